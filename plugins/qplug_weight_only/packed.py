"""Turns `qplug.Codes` into the tensors that a layer stores, and back."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import qplug
from qplug_kernels.runtime.params import ceil_div
from qplug_kernels.weight_only.layout import BAND, TILE_FEATURES, by_band, by_row, pack_codes, unpack_codes


@dataclass(frozen=True)
class PackedWeight:
    """A weight [N, K] as `layout.py` of the kernels arranges it.

    tensors: `codes` and `scales`, and `zero_points`, `minimums`, `outer_scales` and `outer_minimums` if the
        format has them. The codes and the zero points are places among the format's levels.
    """

    format: qplug.WeightFormat
    tensors: Mapping[str, Tensor]
    out_features: int
    in_features: int

    @classmethod
    def of(cls, codes: qplug.Codes) -> PackedWeight:
        format, (outputs, features), outer = codes.format, codes.values.shape, codes.outer_scales
        # The groups cover the tiles.
        groups = ceil_div(features + -features % TILE_FEATURES, format.group) if format.group else 1
        zero = min(range(len(format.levels)), key=lambda index: abs(format.levels[index]))
        tensors = {
            "codes": pack_codes(codes.indices(), format.bits, zero),
            "scales": by_band(format.store_scales(codes.scales, outer), groups),
        }
        if codes.zero_points is not None:
            tensors["zero_points"] = by_band(format.indices_of(codes.zero_points), groups)
        if codes.minimums is not None:
            tensors["minimums"] = by_band(format.store_scales(codes.minimums, codes.outer_minimums), groups)
        for name, units in (("outer_scales", outer), ("outer_minimums", codes.outer_minimums)):
            if units is not None:
                tensors[name] = by_band(units, units.shape[1])
        return cls(format, tensors, outputs, features)

    def to_codes(self) -> qplug.Codes:
        format, outputs = self.format, self.out_features
        groups = ceil_div(self.in_features, format.group or self.in_features)
        rows = {name: by_row(each, outputs, groups) for name, each in self.tensors.items() if name != "codes"}
        values = format.levels_at(unpack_codes(self.tensors["codes"], outputs, self.in_features))
        scales = format.load_scales(rows["scales"], outer := rows.get("outer_scales"))
        codes = qplug.Codes(values, scales, format=format, outer_scales=outer)
        if format.minimums:
            codes.outer_minimums = rows.get("outer_minimums")
            codes.minimums = format.load_scales(rows["minimums"], codes.outer_minimums)
        if format.zero_point:
            codes.zero_points = format.levels_at(rows["zero_points"])
            values.sub_(codes.for_each_feature(codes.zero_points))
        return codes

    def unpack(self) -> tuple[Tensor, Tensor]:
        """The plain values [N, K] and their scales [N, groups]."""
        codes = self.to_codes()
        return codes.values, codes.scales

    def dequantize(self) -> Tensor:
        """The FP32 weight [N, K], exactly."""
        return self.to_codes().dequantize()

    def check(self) -> None:
        """Raise `ValueError` unless the tensors fit the format and the sizes."""
        format, shape = self.format, (self.out_features, self.in_features)
        found, expected = _layout(self.tensors), _expected_layout(format, *shape)
        for name in sorted(found.keys() | expected.keys()):
            if (given := found.get(name, "missing")) != (wanted := expected.get(name, "absent")):
                raise ValueError(f'"{name}" must be {wanted}, but is {given}')
        for name in sorted(found.keys() - {"codes", "zero_points"}):
            stored = self.tensors[name]
            if not (stored if "outer" in name else format.load_scales(stored, None)).isfinite().all():
                raise ValueError(f'"{name}" holds NaN or inf')
        count = len(format.levels)
        if count < 2**format.bits and int(unpack_codes(self.tensors["codes"], *shape).max()) >= count:
            raise ValueError(f'"codes" holds one beyond the {count} levels')


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: f"{each.dtype} {list(each.shape)}" for name, each in tensors.items()}


@functools.cache
def _expected_layout(format: qplug.WeightFormat, outputs: int, features: int) -> dict[str, str]:
    """One band shows what packing gives, and the others repeat it."""
    band = PackedWeight.of(qplug.round_weight(torch.zeros(1, features, device="cpu"), format)).tensors
    return _layout({name: each.expand(ceil_div(outputs, BAND), -1, -1) for name, each in band.items()})
