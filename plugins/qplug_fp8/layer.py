"""The module that replaces `nn.Linear`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

from torch import Tensor, nn

import qplug
from qplug_kernels.fp8.reference import FP8, Fp8Weights, ReferenceRunner, pack_weight
from qplug_kernels.fp8.scaled_mm import ScaledMmRunner, runs_kernels

# E4M3 has no inf, and these bits, with either sign, are its only NaN.
_NAN_BITS = 0x7F


class Fp8Linear(qplug.QuantizedLinear):
    values: Tensor
    scale: Tensor

    @classmethod
    def from_float(cls, layer: nn.Linear) -> Self:
        return cls(layer, _tensors(layer.weight))

    @classmethod
    def from_saved(cls, layer: nn.Linear, tensors: Mapping[str, Tensor]) -> Self:
        """Raises `ValueError` unless `tensors` fit `layer`, which is on the meta device."""
        if layer.weight.ndim != 2:
            raise ValueError("fp8 has linear layers only")
        if (found := _layout(tensors)) != (expected := _layout(_tensors(layer.weight))):
            raise ValueError(f"expected the tensors {expected}, but found {found}")
        if (tensors["values"] & _NAN_BITS == _NAN_BITS).any() or not tensors["scale"].isfinite().all():
            raise ValueError('"values" and "scale" must be finite')
        return cls(layer, tensors)

    def dequantize(self) -> Tensor:
        return self._weights().decode()

    def export_codes(self) -> qplug.Codes:
        values = self.values.view(FP8)[: self.out_features, : self.in_features]
        return qplug.Codes(values, self.scale[: self.out_features, None], bits=8, rounds_inputs=True)

    def build_runner(self) -> ScaledMmRunner | ReferenceRunner:
        return (ScaledMmRunner if runs_kernels(self.values.device) else ReferenceRunner)(self._weights())

    def _weights(self) -> Fp8Weights:
        return Fp8Weights(self.values, self.scale, self.bias, self.in_features, self.out_features)


def _tensors(weight: Tensor) -> dict[str, Tensor]:
    values, scale = pack_weight(weight)
    return {"values": values, "scale": scale}


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: f"{each.dtype} {list(each.shape)}" for name, each in tensors.items() if name != "bias"}
