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
from qplug_kernels.weight_only.layout import Tiles, Unpacking
from qplug_kernels.weight_only.reference import ReferenceRunner
from qplug_kernels.weight_only.runner import CudaRunner
from qplug_weight_only.packed import PackedWeight

# These formats have kernels, and any other runs on the reference.
UNPACKINGS = {qplug.WeightFormat(range(-8, 8), group): Unpacking("Int4", 4, group) for group in (128, 64, 32)}
_NO_KERNEL = "this format has no kernel"


def kernel_refusal(format: qplug.WeightFormat, kernel: str, device: torch.device) -> str | None:
    """Why the option `kernel` cannot be honoured for a format on a device."""
    if format not in UNPACKINGS and kernel not in ("auto", "reference"):
        return f"{_NO_KERNEL}; use kernel=auto"
    return cpu_kernel_obstacle(device, cpu.obstacle) if kernel == "cpu" else kernel_obstacle(kernel, device)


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

    def export_codes(self) -> qplug.Codes:
        return self.packed.to_codes()

    def build_runner(self) -> qplug.Runner:
        reference = ReferenceRunner(self.packed.dequantize, self.bias)
        if (unpacking := UNPACKINGS.get(self.format)) is None:
            return replace(reference, implementation=f"reference ({_NO_KERNEL})")
        tiles = Tiles(self.codes, self.scales, self.out_features, self.in_features, unpacking)
        if self.kernel == "reference":
            return reference
        if self.codes.is_cpu:
            reason = cpu.obstacle()
            return (
                replace(reference, implementation=f"reference ({reason})")
                if reason
                else cpu.CpuRunner(tiles, self.bias)
            )
        if kernel := self._gpu_kernel():
            return CudaRunner(tiles, reference, kernel)
        return replace(reference, implementation=fallback_name(self.codes.device))

    def expert_matrix(self) -> Matrix | None:
        """This layer as the experts' kernels read it, unless it is to run on the reference."""
        unpacking, kernel = UNPACKINGS.get(self.format), self._gpu_kernel()
        if unpacking is None or self.kernel == "reference" or (self.codes.is_cuda and kernel is None):
            return None
        storage = Storage(
            "PackedBand",
            self.out_features,
            self.in_features,
            unpacking=unpacking,
            allows_wgmma=kernel == "sm90",
        )
        return Matrix(
            storage, ReferenceRunner(self.packed.dequantize, self.bias), self.codes, self.scales, self.bias
        )

    def _gpu_kernel(self) -> str | None:
        wishes = (each for each in (self.kernel, "sm90", "sm80") if each.startswith("sm"))
        return next((each for each in wishes if kernel_obstacle(each, self.codes.device) is None), None)

    def extra_repr(self) -> str:
        bits, group = self.format.bits, self.format.group
        return f"{super().extra_repr()}, {bits=}, {group=}, kernel={self.kernel}"
