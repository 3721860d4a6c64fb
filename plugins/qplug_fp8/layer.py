"""The modules that replace `nn.Linear`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

import qplug
from qplug_kernels.experts import runner
from qplug_kernels.experts.fp8 import fp8_matrix
from qplug_kernels.experts.terms import Matrix
from qplug_kernels.fp8.block_scaled_mm import block_runner
from qplug_kernels.fp8.blocks import BLOCK, BlockReferenceRunner, BlockWeights, pack_blocks, round_blocks
from qplug_kernels.fp8.reference import ALIGNMENT, FP8, Fp8Weights, ReferenceRunner, pack_weight
from qplug_kernels.fp8.scaled_mm import ScaledMmRunner, runs_kernels

# E4M3 has no inf, and these bits, with either sign, are its only NaN.
_NAN_BITS = 0x7F


class Fp8Linear(qplug.QuantizedLinear):
    values: Tensor
    scale: Tensor
    experts_runner = staticmethod(runner.experts_runner)

    @classmethod
    def from_float(cls, layer: nn.Linear) -> Self:
        values, scale = pack_weight(layer.weight)
        return cls(layer, {"values": values, "scale": scale})

    @classmethod
    def from_codes(cls, layer: nn.Linear, codes: qplug.Codes) -> Self:
        """Take E4M3 values and scales [N, 1] as they are. `layer` gives the shape and the bias."""
        rows, features = -layer.out_features % ALIGNMENT, -layer.in_features % ALIGNMENT
        values = functional.pad(codes.values.to(FP8).view(torch.uint8), (0, features, 0, rows)).contiguous()
        return cls(
            layer, {"values": values, "scale": functional.pad(codes.scales.float().flatten(), (0, rows))}
        )

    @classmethod
    def from_saved(cls, layer: nn.Linear, tensors: Mapping[str, Tensor]) -> Self:
        """Raises `ValueError` unless `tensors` fit `layer`, which is on the meta device."""
        values, scale = pack_weight(_linear_weight(layer))
        _check_saved(tensors, values.shape, scale.shape)
        return cls(layer, tensors)

    def dequantize(self) -> Tensor:
        return self._weights().decode()

    def export_codes(self) -> qplug.Codes:
        values = self.values.view(FP8)[: self.out_features, : self.in_features]
        return qplug.Codes(values, self.scale[: self.out_features, None], bits=8, rounds_inputs=True)

    def build_runner(self) -> ScaledMmRunner | ReferenceRunner:
        return (ScaledMmRunner if runs_kernels(self.values.device) else ReferenceRunner)(self._weights())

    def expert_matrix(self) -> Matrix | None:
        return _expert_matrix(self, ReferenceRunner(self._weights()), self.scale)

    def _weights(self) -> Fp8Weights:
        return Fp8Weights(self.values, self.scale, self.bias, self.in_features, self.out_features)


class BlockFp8Linear(qplug.QuantizedLinear):
    values: Tensor
    scale: Tensor
    experts_runner = staticmethod(runner.experts_runner)

    @classmethod
    def from_float(cls, layer: nn.Linear) -> Self:
        return cls.from_codes(layer, qplug.Codes(*round_blocks(layer.weight), bits=8, group=BLOCK))

    @classmethod
    def from_codes(cls, layer: nn.Linear, codes: qplug.Codes) -> Self:
        """Take E4M3 values and scales [N, groups] as they are. `layer` gives the shape and the bias."""
        values, scale = pack_blocks(codes.values.to(FP8), codes.scales)
        return cls(layer, {"values": values, "scale": scale})

    @classmethod
    def from_saved(cls, layer: nn.Linear, tensors: Mapping[str, Tensor]) -> Self:
        """Raises `ValueError` unless `tensors` fit `layer`, which is on the meta device."""
        outputs, features = _linear_weight(layer).shape
        rows, groups = outputs + -outputs % ALIGNMENT, -(-features // BLOCK)
        is_by_row = "scale" in tensors and tensors["scale"].shape[:1] == (rows,)
        _check_saved(tensors, (rows, groups * BLOCK), (rows if is_by_row else -(-rows // BLOCK), groups))
        return cls(layer, tensors)

    def dequantize(self) -> Tensor:
        return self._weights().decode()

    def export_codes(self) -> qplug.Codes:
        values = self.values.view(FP8)[: self.out_features, : self.in_features]
        scales = self._weights().row_scales()[: self.out_features]
        return qplug.Codes(values, scales, bits=8, group=BLOCK, rounds_inputs=True)

    def build_runner(self) -> qplug.Runner:
        return block_runner(self._weights())

    def expert_matrix(self) -> Matrix | None:
        weights = self._weights()
        return _expert_matrix(self, BlockReferenceRunner(weights), weights.row_scales())

    def _weights(self) -> BlockWeights:
        return BlockWeights(self.values, self.scale, self.bias, self.in_features, self.out_features)


def _expert_matrix(
    layer: Fp8Linear | BlockFp8Linear, reference: qplug.Runner, scales: Tensor
) -> Matrix | None:
    """The layer as the experts' kernels read it, unless its GPU has no FP8."""
    if layer.values.is_cuda and not runs_kernels(layer.values.device):
        return None
    return fp8_matrix(reference, layer.values, scales, layer.bias, (layer.out_features, layer.in_features))


def _linear_weight(layer: nn.Linear) -> Tensor:
    if layer.weight.ndim != 2:
        raise ValueError("fp8 has linear layers only")
    return layer.weight


def _check_saved(tensors: Mapping[str, Tensor], values: tuple[int, ...], scale: tuple[int, ...]) -> None:
    found = {name: f"{each.dtype} {list(each.shape)}" for name, each in tensors.items() if name != "bias"}
    expected = {"values": f"{torch.uint8} {list(values)}", "scale": f"{torch.float32} {list(scale)}"}
    if found != expected:
        raise ValueError(f"expected the tensors {expected}, but found {found}")
    if (tensors["values"] & _NAN_BITS == _NAN_BITS).any() or not tensors["scale"].isfinite().all():
        raise ValueError('"values" and "scale" must be finite')
