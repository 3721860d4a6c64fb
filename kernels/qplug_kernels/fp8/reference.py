"""The stored form of an FP8 layer, and its arithmetic in plain torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.runtime import fallback_name

FP8 = torch.float8_e4m3fn
MAX_VALUE = 448
# The first cards with FP8 tensor cores.
MIN_CAPABILITY = (8, 9)
# Keeps 448 / peak finite, so that an all-zero row gives the bias.
MIN_PEAK = 1e-30
# `torch._scaled_mm` takes only multiples of this for K and N.
ALIGNMENT = 16


@dataclass(frozen=True)
class Fp8Weights:
    """Kp and Np are the features rounded up to ALIGNMENT, with zero weights.

    values: uint8 [Np, Kp], the bits of E4M3 numbers. Libraries would cast a floating-point type to FP16.
    scale: float32 [Np].
    bias: [out_features], or `None`.
    """

    values: Tensor
    scale: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int

    def decode(self) -> Tensor:
        """The float32 [out_features, in_features] that the weights stand for."""
        decoded = self.values.view(FP8).float().mul_(self.scale[:, None])
        return decoded[: self.out_features, : self.in_features]


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Round [M, K] to E4M3 with one scale for each row, float32 [M, 1]."""
    rows = rows.float()
    peak = rows.abs().amax(1, keepdim=True).clamp_(min=MIN_PEAK)
    largest = torch.full_like(peak, MAX_VALUE)
    return (rows * (largest / peak)).to(FP8), peak / largest


def round_weights(weights: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Round float32 weights to E4M3, with a float32 scale that is shared along the axes, which it keeps.

    The scales are numbers of BF16, so that a runtime which loads them in 16 bits decodes the same weights.
    """
    scales = (weights.abs().amax(axes, keepdim=True).clamp_(min=MIN_PEAK) / MAX_VALUE).bfloat16().float()
    return (weights / scales).clamp_(-MAX_VALUE, MAX_VALUE).to(FP8), scales


def pack_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The `values` and the `scale` for a float [N, K]."""
    outputs, features = weight.shape
    padded = functional.pad(weight.float(), (0, -features % ALIGNMENT, 0, -outputs % ALIGNMENT))
    values, scale = round_weights(padded, (1,))
    return values.view(torch.uint8), scale.flatten()


class ReferenceRunner:
    def __init__(self, weights: Fp8Weights) -> None:
        self.weights = weights
        self.implementation = fallback_name(weights.values.device, min_capability=MIN_CAPABILITY)

    def __call__(self, input: Tensor) -> Tensor:
        values, scale = quantize_rows(input.reshape(-1, input.shape[-1]))
        output = functional.linear(values.float(), self.weights.decode()).mul_(scale)
        if self.weights.bias is not None:
            output += self.weights.bias
        return output.to(input.dtype).view(*input.shape[:-1], -1)
