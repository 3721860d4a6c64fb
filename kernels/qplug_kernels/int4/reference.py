"""A 4-bit layer in plain torch, for any device."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from qplug_kernels.int4.weight import Int4Weight


@dataclass(frozen=True)
class ReferenceRunner:
    """Multiplies in FP32 by a weight that lives only for the call."""

    weight: Int4Weight
    bias: Tensor | None
    implementation: str = "reference"
    decodes_on_every_call: bool = True

    def __call__(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return functional.linear(input.float(), self.weight.dequantize(), bias).to(input.dtype)
