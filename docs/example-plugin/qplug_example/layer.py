"""The layer. `qplug.QuantizedLinear` makes it a drop-in, so only the arithmetic is here."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import qplug


def round_weight(weight: Tensor, bits: int) -> dict[str, Tensor]:
    """INT8 `codes` [N, K] and FP32 `scale` [N, 1], whose product is near `weight`."""
    largest_code = 2 ** (bits - 1) - 1
    weight = weight.float()
    scale = weight.abs().amax(dim=1, keepdim=True) / largest_code
    # An all-zero row has a scale of zero.
    codes = (weight / scale).nan_to_num(0).round().to(torch.int8)
    return {"codes": codes, "scale": scale}


class RoundedLinear(qplug.QuantizedLinear):
    codes: Tensor
    scale: Tensor

    def dequantize(self) -> Tensor:
        return self.codes * self.scale

    def build_runner(self) -> qplug.Runner:
        return DecodeAndMultiply(self.codes, self.scale, self.bias)


@dataclass
class DecodeAndMultiply:
    """A real backend would launch its kernel here."""

    codes: Tensor
    scale: Tensor
    bias: Tensor | None
    implementation: str = "reference"

    def __call__(self, input: Tensor) -> Tensor:
        output = input.float() @ (self.codes * self.scale).T
        if self.bias is not None:
            output += self.bias
        return output.to(input.dtype)
