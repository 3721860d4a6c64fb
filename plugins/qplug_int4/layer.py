"""The module that replaces `nn.Linear`."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

import qplug
from qplug_kernels.int4 import cpu
from qplug_kernels.int4.reference import ReferenceRunner
from qplug_kernels.int4.runner import CudaRunner
from qplug_kernels.int4.weight import Int4Weight
from qplug_kernels.runtime import kernel_obstacle


class Int4Linear(qplug.QuantizedLinear):
    """`kernel` is the option as it was given. It holds where it can, so that a model can be moved."""

    codes: Tensor
    scales: Tensor
    fusable = True
    releasable = "codes"

    def __init__(self, layer: nn.Linear, tensors: Mapping[str, Tensor], kernel: str) -> None:
        super().__init__(layer, tensors)
        self.kernel = kernel

    @property
    def int4_weight(self) -> Int4Weight:
        return Int4Weight(self.codes, self.scales, self.out_features, self.in_features)

    def dequantize(self) -> Tensor:
        return self.int4_weight.dequantize()

    def export_codes(self) -> qplug.Codes:
        return qplug.Codes(*self.int4_weight.unpack(), bits=4, group=self.int4_weight.group)

    def build_runner(self) -> qplug.Runner:
        if self.codes.is_cpu and self.kernel != "reference":
            if reason := cpu.obstacle():
                return ReferenceRunner(self.int4_weight, self.bias, f"reference ({reason})")
            return cpu.CpuRunner(self.int4_weight, self.bias)
        wishes = [each for each in (self.kernel, "sm90", "sm80", "reference") if each not in ("auto", "cpu")]
        kernel = next(kernel for kernel in wishes if kernel_obstacle(kernel, self.codes.device) is None)
        if kernel == "reference":
            return ReferenceRunner(self.int4_weight, self.bias)
        return CudaRunner(self.int4_weight, self.bias, kernel)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group={self.int4_weight.group}, kernel={self.kernel}"
