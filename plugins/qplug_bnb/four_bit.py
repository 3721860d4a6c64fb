"""NF4 and FP4 weights, with an FP32 scale for each block of 64 along a row.

Stored: `codes` UINT8 [N, P / 2], the even column in the high half of each byte, and `absmax` FP32
[N * P / 64]. P is K rounded up to a whole block, because bitsandbytes' fast kernels need whole blocks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import bitsandbytes
import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, get_4bit_type, quantize_4bit
from torch import Tensor, nn

import qplug
from qplug_bnb.stored import IMPLEMENTATION, cast_bias, check_tensors

BLOCK = 64


def quantize(layer: nn.Linear, kind: str) -> FourBitLinear:
    weight = nn.functional.pad(layer.weight.detach().float(), (0, -layer.in_features % BLOCK))
    codes, state = quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type=kind)
    return FourBitLinear(layer, {"codes": codes.view(layer.out_features, -1), "absmax": state.absmax}, kind)


class FourBitLinear(qplug.QuantizedLinear):
    codes: Tensor
    absmax: Tensor

    def __init__(self, layer: nn.Linear, tensors: Mapping[str, Tensor], kind: str) -> None:
        rows, columns = layer.out_features, layer.in_features + -layer.in_features % BLOCK
        check_tensors(tensors, (rows, columns // 2), torch.uint8, rows * columns // BLOCK)
        super().__init__(layer, tensors)
        self.kind = kind

    def dequantize(self) -> Tensor:
        weight: Tensor = dequantize_4bit(self.codes.view(-1, 1), self._quant_state())
        return weight[:, : self.in_features]

    def build_runner(self) -> qplug.Runner:
        return _Runner(self.codes, self._quant_state(), self.bias, -self.in_features % BLOCK)

    def _quant_state(self) -> QuantState:
        return QuantState(
            absmax=self.absmax,
            shape=torch.Size((self.out_features, 2 * self.codes.shape[1])),
            code=get_4bit_type(self.kind, device=self.codes.device),
            blocksize=BLOCK,
            quant_type=self.kind,
            dtype=torch.float32,
        )


@dataclass(frozen=True)
class _Runner:
    """The call that `bitsandbytes.nn.Linear4bit` makes, computing in the dtype of the input."""

    codes: Tensor
    state: QuantState
    bias: Tensor | None
    padding: int
    implementation: str = IMPLEMENTATION

    def __call__(self, input: Tensor) -> Tensor:
        if self.padding:
            input = nn.functional.pad(input, (0, self.padding))
        bias = cast_bias(self.bias, input.dtype)
        output: Tensor = bitsandbytes.matmul_4bit(input, self.codes, self.state, bias=bias)
        return output
