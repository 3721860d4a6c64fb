"""A weight-only layer in plain torch, for any format and any device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class ReferenceRunner:
    """Multiplies in FP32 by the weight [N, K] from `dequantize`, which lives only for the call."""

    dequantize: Callable[[], Tensor]
    bias: Tensor | None
    implementation: str = "reference"
    decodes_on_every_call: bool = True

    def __call__(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return functional.linear(input.float(), self.dequantize(), bias).to(input.dtype)
