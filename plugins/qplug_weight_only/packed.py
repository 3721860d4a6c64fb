"""Turns `qplug.Codes` into the tensors that a layer stores, and back."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

import qplug
from qplug_kernels.runtime.params import ceil_div
from qplug_kernels.weight_only.cpu import CpuRunner
from qplug_kernels.weight_only.layout import BAND, pack_codes, unpack_codes, unpack_rows
from qplug_kernels.weight_only.scaling import WHOLE_ROW, Scaling
from qplug_kernels.weight_only.unpacking import Tiles, Unpacking, codes_of, indices_of


@functools.cache
def unpacking_of(format: qplug.WeightFormat) -> Unpacking:
    scales, group = format.scales.removesuffix("_divided"), format.group or WHOLE_ROW
    return Unpacking(format.levels, Scaling(scales, group, format.minimums, format.zero_point))


@dataclass(frozen=True)
class PackedWeight:
    """A weight [N, K] as the kernels read it.

    tensors: `codes` as `layout.py` arranges them, and `scales` as `scaling.py` does. E4M3 scales also have
        `outer_scales`, FP32 [bands, 1, 16].
    """

    format: qplug.WeightFormat
    tensors: Mapping[str, Tensor]
    out_features: int
    in_features: int

    @classmethod
    def of(cls, codes: qplug.Codes) -> PackedWeight:
        format, (outputs, features) = codes.format, codes.values.shape
        fields = {"scales": format.store_scales(codes.scales, codes.outer_scales)}
        if codes.zero_points is not None:
            fields["zero_points"] = format.indices_of(codes.zero_points)
        if codes.minimums is not None:
            fields["minimums"] = format.store_scales(codes.minimums, codes.outer_minimums)
        for name in ("outer_scales", "outer_minimums"):
            if (units := getattr(codes, name)) is not None:
                fields[name] = units
        scaling, zero = unpacking_of(format).scaling, [*format.levels].index(min(format.levels, key=abs))
        filler = int(codes_of(torch.tensor(zero, device="cpu"), format.levels))
        tensors = {
            "codes": pack_codes(codes_of(codes.indices(), format.levels), format.bits, filler),
            "scales": scaling.pack(fields, features),
        }
        if scaling.has_row_scales:
            padded = functional.pad(fields["outer_scales"][:, 0].float(), (0, -outputs % BAND), value=1)
            tensors["outer_scales"] = padded.view(-1, 1, BAND)
        return cls(format, tensors, outputs, features)

    def tiles(self) -> Tiles:
        factors = self.tensors.get("outer_scales")
        if factors is not None and self.format.scales == "e4m3_divided":
            factors = factors.reciprocal()
        codes, scales, unpacking = self.tensors["codes"], self.tensors["scales"], unpacking_of(self.format)
        return Tiles(codes, scales, factors, self.out_features, self.in_features, unpacking)

    def cpu_runner(self, bias: Tensor | None) -> CpuRunner:
        others = {name: each for name, each in self.tensors.items() if name != "codes"}
        return CpuRunner(self.tiles(), replace(self, tensors=others)._factors, bias)

    def to_codes(self, rows: Tensor | None = None) -> qplug.Codes:
        """The whole weight, or only the rows at the indices [n]."""
        format, fields = self.format, self._fields(rows)
        values = format.levels_at(self._indices(rows))
        scales = format.load_scales(fields["scales"], outer := fields.get("outer_scales"))
        codes = qplug.Codes(values, scales, format=format, outer_scales=outer)
        if format.minimums:
            codes.outer_minimums = fields.get("outer_minimums")
            codes.minimums = format.load_scales(fields["minimums"], codes.outer_minimums)
        if format.zero_point:
            codes.zero_points = format.levels_at(fields["zero_points"])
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
        fields = self._fields()
        zero_points = fields.pop("zero_points", None)
        for name, stored in fields.items():
            if not (stored if "outer" in name else format.load_scales(stored, None)).isfinite().all():
                raise ValueError(f'"{name}" holds NaN or inf')
        count = len(format.levels)
        if zero_points is not None and int(zero_points.max()) >= count:
            raise ValueError(f'"scales" holds a zero point beyond the {count} levels')
        if count < 2**format.bits and int(self._indices().max()) >= count:
            raise ValueError(f'"codes" holds one beyond the {count} levels')

    def _factors(self) -> tuple[Tensor, Tensor | None]:
        """The FP32 scales [N, groups], and what zero points or minimums take from each weight of a group."""
        format, fields = self.format, self._fields()
        scales = format.load_scales(fields["scales"], fields.get("outer_scales")).float()
        if format.minimums:
            return scales, format.load_scales(fields["minimums"], fields.get("outer_minimums")).float()
        return scales, scales * format.levels_at(fields["zero_points"]) if format.zero_point else None

    def _indices(self, rows: Tensor | None = None) -> Tensor:
        packed, features = self.tensors["codes"], self.in_features
        codes = (
            unpack_codes(packed, self.out_features, features)
            if rows is None
            else unpack_rows(packed, rows, features)
        )
        return indices_of(codes, self.format.levels)

    def _fields(self, rows: Tensor | None = None) -> dict[str, Tensor]:
        """All that is stored beside the codes, by its name in `qplug.Codes`, with a row for each channel."""
        bands = slice(None) if rows is None else rows // BAND
        fields = unpacking_of(self.format).scaling.unpack(self.tensors["scales"][bands], self.in_features)
        if (outer := self.tensors.get("outer_scales")) is not None:
            fields["outer_scales"] = outer[bands].mT
        if rows is None:
            return {name: each.flatten(0, 1)[: self.out_features] for name, each in fields.items()}
        place = torch.arange(len(rows), device=rows.device), rows % BAND
        return {name: each[place] for name, each in fields.items()}


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: f"{each.dtype} {list(each.shape)}" for name, each in tensors.items()}


@functools.cache
def _expected_layout(format: qplug.WeightFormat, outputs: int, features: int) -> dict[str, str]:
    """One band shows what packing gives, and the others repeat it."""
    band = PackedWeight.of(qplug.round_weight(torch.zeros(1, features, device="cpu"), format)).tensors
    return _layout({name: each.expand(ceil_div(outputs, BAND), -1, -1) for name, each in band.items()})
