"""The stored form of an FP8 layer with scales for blocks, and its arithmetic in plain torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.fp8.reference import ALIGNMENT, FP8, quantize_rows, round_weights

BLOCK = 128


@dataclass(frozen=True)
class BlockWeights:
    """Kp is the input features rounded up to BLOCK, and Np the outputs to ALIGNMENT, with zero weights.

    values: uint8 [Np, Kp], the bits of E4M3 numbers.
    scale: float32 [ceil(Np / BLOCK), Kp / BLOCK], which multiplies. It is [Np, Kp / BLOCK] where the rows
        share no scales in such blocks, as where a gate and its up projection were joined inside one.
    bias: [out_features], or `None`.
    """

    values: Tensor
    scale: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int

    @property
    def shares_rows(self) -> bool:
        return len(self.scale) < len(self.values)

    def row_scales(self) -> Tensor:
        """The float32 [Np, Kp / BLOCK]."""
        return self.scale.repeat_interleave(BLOCK, 0)[: len(self.values)] if self.shares_rows else self.scale

    def decode(self) -> Tensor:
        """The float32 [out_features, in_features] that the weights stand for."""
        decoded: Tensor = (
            self.values.view(FP8).float().unflatten(1, (-1, BLOCK)).mul_(self.row_scales()[..., None])
        )
        return decoded.flatten(1)[: self.out_features, : self.in_features]


def round_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round a float [N, K] to E4M3 [N, K], with float32 scales [N, groups] that a block's rows repeat."""
    outputs, features = weight.shape
    padded = functional.pad(weight.float(), (0, -features % BLOCK, 0, -outputs % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    values, scales = round_weights(blocks, (1, 3))
    return values.view(padded.shape)[:outputs, :features], scales[:, 0, :, 0].repeat_interleave(BLOCK, 0)[
        :outputs
    ]


def pack_blocks(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Give the `values` and the `scale` for E4M3 [N, K] and its scales [N, groups]."""
    outputs, features = values.shape
    rows, scales = -outputs % ALIGNMENT, scales.float()
    shared = scales[::BLOCK]
    is_shared = torch.equal(shared.repeat_interleave(BLOCK, 0)[:outputs], scales)
    scale = shared if is_shared else functional.pad(scales, (0, 0, 0, rows))
    bits = functional.pad(values.view(torch.uint8), (0, -features % BLOCK, 0, rows))
    return bits.contiguous(), scale.clone(memory_format=torch.contiguous_format)


def quantize_groups(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Round [M, Kp] to E4M3 with a scale for each BLOCK features of a row, float32 [M, Kp / BLOCK]."""
    values, scales = quantize_rows(rows.reshape(-1, BLOCK))
    return values.view(rows.shape), scales.view(len(rows), -1)


@dataclass(frozen=True)
class BlockReferenceRunner:
    weights: BlockWeights
    implementation: str = "reference"

    def __call__(self, input: Tensor) -> Tensor:
        features = self.weights.in_features
        values, scales = quantize_groups(functional.pad(input.reshape(-1, features), (0, -features % BLOCK)))
        rounded = values.float().unflatten(1, (-1, BLOCK)).mul_(scales[..., None]).flatten(1)
        output = functional.linear(rounded[:, :features], self.weights.decode())
        if self.weights.bias is not None:
            output += self.weights.bias
        return output.to(input.dtype).view(*input.shape[:-1], -1)
