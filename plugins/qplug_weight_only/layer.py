"""The module that replaces `nn.Linear`, and the choice of what runs it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

import qplug
from qplug_kernels.cpu_support import cpu_kernel_obstacle
from qplug_kernels.experts import runner
from qplug_kernels.experts.terms import Matrix, Storage
from qplug_kernels.runtime import fallback_name, kernel_obstacle
from qplug_kernels.weight_only import cpu
from qplug_kernels.weight_only.reference import ReferenceRunner
from qplug_kernels.weight_only.runner import CudaRunner
from qplug_weight_only.packed import PackedWeight, unpacking_of


def kernel_refusal(format: qplug.WeightFormat, kernel: str, device: torch.device) -> str | None:
    """Why the option `kernel` cannot be honoured for a format on a device."""
    if kernel not in ("auto", "reference") and (reason := _format_obstacle(format, kernel == "cpu")):
        return f"{reason}; use kernel=auto"
    return cpu_kernel_obstacle(device, cpu.obstacle) if kernel == "cpu" else kernel_obstacle(kernel, device)


def _format_obstacle(format: qplug.WeightFormat, on_cpu: bool) -> str | None:
    return cpu.format_obstacle(unpacking_of(format)) if on_cpu else unpacking_of(format).obstacle


class WeightOnlyLinear(qplug.QuantizedLinear):
    """`kernel` is the option as it was given. It holds where it can, so that a model can be moved."""

    codes: Tensor
    scales: Tensor
    fusable = True
    releasable = "codes"
    experts_runner = staticmethod(runner.experts_runner)

    def __init__(
        self, layer: nn.Linear, tensors: Mapping[str, Tensor], format: qplug.WeightFormat, kernel: str
    ) -> None:
        super().__init__(layer, tensors)
        self.format, self.kernel = format, kernel

    @classmethod
    def from_codes(cls, layer: nn.Linear, codes: qplug.Codes, kernel: str = "auto") -> Self:
        """A layer with these codes as they are, and with the shape, the dtype and the bias of `layer`."""
        if codes.values.shape != layer.weight.shape or codes.rounds_inputs or codes.input_scale is not None:
            raise ValueError(
                f"give codes of the shape {list(layer.weight.shape)} that leave the input as it is"
            )
        return cls(layer, PackedWeight.of(codes).tensors, codes.format, kernel)

    @property
    def packed(self) -> PackedWeight:
        tensors = {name: tensor for name, tensor in self._buffers.items() if tensor is not None}
        return PackedWeight(self.format, tensors, self.out_features, self.in_features)

    # The manual gives the stored tensors of `int4` by this name.
    int4_weight = packed

    def dequantize(self) -> Tensor:
        return self.packed.dequantize()

    def dequantize_rows(self, rows: Tensor) -> Tensor:
        return self.packed.to_codes(rows).dequantize()

    def export_codes(self) -> qplug.Codes:
        return self.packed.to_codes()

    def build_runner(self) -> qplug.Runner:
        reference = ReferenceRunner(self.packed.dequantize, self.bias)
        if self.kernel == "reference":
            return reference
        on_cpu = self.codes.is_cpu
        if reason := _format_obstacle(self.format, on_cpu) or (cpu.obstacle() if on_cpu else None):
            return replace(reference, implementation=f"reference ({reason})")
        if on_cpu:
            return self.packed.cpu_runner(self.bias)
        if kernel := self._gpu_kernel():
            return CudaRunner(self.packed.tiles(), reference, kernel)
        return replace(reference, implementation=fallback_name(self.codes.device))

    def expert_matrix(self) -> Matrix | None:
        """This layer as the experts' kernels read it, unless it is to run on the reference."""
        packed, kernel = self.packed, self._gpu_kernel()
        tiles, sizes = packed.tiles(), (self.out_features, self.in_features)
        if tiles.unpacking.obstacle or self.kernel == "reference" or (self.codes.is_cuda and kernel is None):
            return None
        storage = Storage("PackedBand", *sizes, unpacking=tiles.unpacking, allows_wgmma=kernel == "sm90")
        reference = ReferenceRunner(packed.dequantize, self.bias)
        return Matrix(storage, reference, tiles.codes, tiles.scales, tiles.row_scales, self.bias)

    def _gpu_kernel(self) -> str | None:
        wishes = (each for each in (self.kernel, "sm90", "sm80") if each.startswith("sm"))
        return next((each for each in wishes if kernel_obstacle(each, self.codes.device) is None), None)

    def extra_repr(self) -> str:
        bits, group = self.format.bits, self.format.group
        return f"{super().extra_repr()}, {bits=}, {group=}, kernel={self.kernel}"
