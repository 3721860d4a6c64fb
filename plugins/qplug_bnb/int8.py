"""LLM.int8(): INT8 weights and activations, with outlier features multiplied as floats.

Stored: `codes` INT8 [N, K] and `absmax` FP32 [N]. A weight is `code * absmax / 127`.

Unlike `Linear8bitLt`, it makes one more pass so as not to hide a NaN, and under `threshold=0` it rescales
inputs that would overflow FP16. benchmarks/bnb_fairness.py times it beside that layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant
from torch import Tensor, nn

import qplug
from qplug_bnb.stored import IMPLEMENTATION, cast_bias, check_tensors

# About the default threshold, and so the range of inputs that bitsandbytes' FP16 outputs are made for.
_SAFE_PEAK = 8


def quantize(layer: nn.Linear, threshold: float) -> Int8Linear | qplug.Skip:
    codes, absmax, _ = int8_vectorwise_quant(layer.weight.detach().to(torch.float16).contiguous())
    if not absmax.isfinite().all():
        return qplug.Skip("weights beyond the range of FP16, which bitsandbytes quantizes from")
    return Int8Linear(layer, {"codes": codes, "absmax": absmax}, threshold)


class Int8Linear(qplug.QuantizedLinear):
    codes: Tensor
    absmax: Tensor

    def __init__(self, layer: nn.Linear, tensors: Mapping[str, Tensor], threshold: float) -> None:
        check_tensors(tensors, (layer.out_features, layer.in_features), torch.int8, layer.out_features)
        super().__init__(layer, tensors)
        self.threshold = threshold

    def dequantize(self) -> Tensor:
        weight: Tensor = int8_vectorwise_dequant(self.codes, self.absmax)
        return weight

    def build_runner(self) -> qplug.Runner:
        # torch's INT8 product on the CPU reads past a single column whose two strides are both 1.
        codes = self.codes.view(1, -1).T if self.in_features == 1 else self.codes
        return _Runner(codes, self.absmax, self.bias, self.threshold)


@dataclass(frozen=True)
class _Runner:
    """The operators that `bitsandbytes.nn.Linear8bitLt` calls for inference, in the same order.

    That class itself takes at most three dimensions, logs a warning on each call that is not FP16, and on
    CUDA turns a NaN in the input into a finite output.
    """

    codes: Tensor
    absmax: Tensor
    bias: Tensor | None
    threshold: float
    implementation: str = IMPLEMENTATION

    def __call__(self, input: Tensor) -> Tensor:
        rows, bias = input.view(-1, input.shape[-1]), cast_bias(self.bias, input.dtype)
        if self.threshold or input.dtype == torch.float16:
            output = self._multiply(rows, bias)
        else:
            # bitsandbytes takes inputs through FP16, and on CUDA outputs too. With no threshold to set large
            # values aside, rows are brought into that range by a power of two, which changes no code.
            peaks = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
            scales = (peaks / _SAFE_PEAK).log2().ceil().exp2().clamp(min=1)
            output = self._multiply(rows / scales, None)
            output = output * scales if bias is None else torch.addcmul(bias, output, scales)
        return output.view(*input.shape[:-1], -1)

    def _multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        # The CUDA kernel's maximum passes over NaN but not over inf. The copy matters on the CPU too, where
        # bitsandbytes writes into its input for a moment.
        halves = rows.half().nan_to_num(torch.inf, torch.inf, -torch.inf)
        row_codes, row_absmax, outlier_columns = int8_vectorwise_quant(halves, threshold=self.threshold)
        output: Tensor = torch.ops.bitsandbytes.int8_mixed_scaled_mm.default(
            rows, row_codes, self.codes, row_absmax, self.absmax, outlier_columns, bias
        )[0]
        return output
