"""The form in which recovery trains INT8 codes. The 2:4 pattern, scales, smoothing and rotation all stay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

import qplug
from qplug_kernels.int8.packing import dequantize, for_plain_inputs, load_rows
from qplug_kernels.int8.weights import MAX_CODE, Int8Weights, aligned

# Bounds a unit in a row of zeros, whose scale is next to nothing.
_MAX_CODES_A_UNIT = 1000


class TrainableInt8(qplug.Trainable):
    """shift: like the stored values, in units of the float weight's root mean square."""

    rates: ClassVar[Mapping[str, float]] = {"shift": 2.5e-3}

    def __init__(self, weights: Int8Weights, shape: Sequence[int]) -> None:
        """`shape` is the float weight's."""
        super().__init__()
        self._weights, self._shape = weights, shape
        self._places = _kept_places(weights) if weights.sparse else None
        units = _units(weights).expand(weights.out_features, -1)
        units = units if self._places is None else units.gather(1, self._places)
        self._codes_a_unit = (units / weights.scale[:, None]).nan_to_num_().clamp_(max=_MAX_CODES_A_UNIT)
        self.shift = nn.Parameter(torch.zeros_like(weights.values, dtype=torch.float32))

    def forward(self) -> Tensor:
        weights, (outputs, channels, *kernel_size) = self._weights, self._shape
        stored = self._codes(self.exact) * weights.scale[:, None]
        if self._places is not None:
            stored = stored.new_zeros(outputs, weights.padded_features).scatter_(1, self._places, stored)
        by_tap = stored.view(outputs, weights.taps, -1)
        if by_tap.shape[2] != weights.code_features:
            by_tap = by_tap[:, :, : weights.code_features]
        return for_plain_inputs(by_tap, weights).mT.reshape(outputs, channels, *kernel_size).contiguous()

    def tensors(self) -> dict[str, Tensor]:
        return {"values": self._codes(exact=True).to(torch.int8)}

    def _codes(self, exact: bool) -> Tensor:
        codes = self.shift * self._codes_a_unit + self._weights.values
        return (self.rounded if exact else torch.clamp)(codes, -MAX_CODE, MAX_CODE)


def _kept_places(weights: Int8Weights) -> Tensor:
    """int64 [N, Kp / 2]: the feature of each stored value. A rotated layer's rows include their padding."""
    marks = replace(weights, values=torch.ones_like(weights.values), rotated=True)
    return load_rows(marks, slice(None)).nonzero()[:, 1].reshape(weights.out_features, -1).contiguous()


def _units(weights: Int8Weights) -> Tensor:
    """[Kp]: a typical weight of each feature, as it is stored. Smoothing has made some far larger."""
    # The features of a rotated layer each mix many, and so are alike.
    plain = replace(weights, input_scale=None) if weights.rotated else weights
    units = dequantize(plain).square().mean().sqrt().expand(aligned(weights.in_features))
    if plain.input_scale is not None:
        units = units / functional.pad(plain.input_scale, (0, len(units) - weights.in_features), value=1)
    return units.repeat(weights.taps)
