"""The stored form of everything that turns a weight's levels into numbers.

Each band of 16 channels has a row of records, and a record covers a span of features: a block of 256 if the
scales are integers, 64 if they are other single bytes, and otherwise one group. It holds its fields one after
the other, and zeros up to a multiple of 16 bytes. A field is a stream of bits, from the lowest up, in the
order [8 pairs of channels, entries, 2 channels]. So one copy brings a kernel all that a tile needs, and a
lane's numbers lie together.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.runtime.params import ceil_div
from qplug_kernels.weight_only.layout import BAND, TILE_FEATURES, join_bits, split_bits

_BLOCK = 256
# The group of a format that has one scale for each row.
WHOLE_ROW = 2**30


class _Kind(NamedTuple):
    """`name` is a kind of scale in `scaling.cuh`. Scales of at most a byte come and go as uint8."""

    name: str
    bits: int
    dtype: torch.dtype = torch.uint8
    is_signed: bool = False

    @property
    def has_blocks(self) -> bool:
        return self.name.startswith("Integer")


_KINDS = {
    "fp16": _Kind("FloatScales<Half>", 16, torch.float16),
    "bf16": _Kind("FloatScales<BFloat16>", 16, torch.bfloat16),
    "fp32": _Kind("FloatScales<float>", 32, torch.float32),
    "e4m3": _Kind("E4m3Scales", 8),
    "power_of_two": _Kind("PowersOfTwo", 8),
    "uint4": _Kind("IntegerScales<4,false>", 4),
    "uint6": _Kind("IntegerScales<6,false>", 6),
    "int6": _Kind("IntegerScales<6,true>", 6, is_signed=True),
    "int8": _Kind("IntegerScales<8,true>", 8, is_signed=True),
}
_ZERO_POINT = _Kind("", 8)


class _Field(NamedTuple):
    kind: _Kind
    entries: int
    start: int

    @property
    def size(self) -> int:
        return self.entries * BAND * self.kind.bits // 8


@dataclass(frozen=True)
class Scaling:
    """`scales` names their type as `qplug.WeightFormat` does."""

    scales: str
    group: int
    minimums: bool = False
    zero_points: bool = False

    @property
    def span(self) -> int:
        kind = _KINDS[self.scales]
        if kind.has_blocks:
            return _BLOCK
        return TILE_FEATURES if kind.bits == 8 and TILE_FEATURES % self.group == 0 else self.group

    @property
    def has_row_scales(self) -> bool:
        """Whether the scales count in units of an FP32 for each channel, which no record holds."""
        return self.scales == "e4m3"

    @functools.cached_property
    def fields(self) -> dict[str, _Field]:
        kind, groups = _KINDS[self.scales], self.span // self.group
        names = ["scales", *["minimums"] * self.minimums]
        sizes = {f"outer_{name}": (_KINDS["fp16"], 1) for name in names if kind.has_blocks}
        sizes |= dict.fromkeys(names, (kind, groups))
        sizes |= {"zero_points": (_ZERO_POINT, groups)} if self.zero_points else {}
        fields, start = {}, 0
        for name, size in sizes.items():
            fields[name] = _Field(*size, start)
            start += fields[name].size
        return fields

    def record_bytes(self, tiles: int = 1) -> int:
        """The bytes of the records that this many tiles of one band need."""
        return ceil_div(tiles * TILE_FEATURES, self.span) * self._size

    def macros(self) -> dict[str, str | int]:
        starts = {f"{name.upper()}_AT": field.start for name, field in self.fields.items()}
        sizes = {"GROUP": self.group, "SPAN": self.span, "RECORD_BYTES": self._size}
        return {"SCALES": _KINDS[self.scales].name, **sizes, **starts}

    def pack(self, values: Mapping[str, Tensor], features: int) -> Tensor:
        """Pack each field's [N, entries] as [bands, records, bytes], or as floats if it has only those."""
        count, parts = ceil_div(features + -features % TILE_FEATURES, self.span), []
        for name, (kind, entries, _) in self.fields.items():
            own = values[name].to(kind.dtype)
            padded = functional.pad(own, (0, count * entries - own.shape[1], 0, -len(own) % BAND))
            ordered = padded.reshape(-1, 8, 2, count, entries).permute(0, 3, 1, 4, 2).flatten(2).contiguous()
            parts.append(ordered.view(torch.uint8) if kind.bits >= 8 else join_bits(ordered, kind.bits))
        records = torch.cat(parts, 2)
        records = functional.pad(records, (0, self._size - records.shape[2]))
        return records.view(_KINDS[self.scales].dtype) if len(parts) == 1 else records

    def unpack(self, records: Tensor, features: int) -> dict[str, Tensor]:
        """The fields that `pack` was given, each as [bands, 16, entries]."""
        values = {}
        for name, field in self.fields.items():
            kind, stream = field.kind, records.view(torch.uint8).narrow(2, field.start, field.size)
            own = stream.contiguous().view(kind.dtype) if kind.bits >= 8 else split_bits(stream, kind.bits)
            if kind.is_signed:
                own = ((own << 8 - kind.bits).view(torch.int8) >> 8 - kind.bits).view(torch.uint8)
            rows = own.unflatten(2, (8, field.entries, 2)).permute(0, 2, 4, 1, 3).flatten(3).flatten(1, 2)
            values[name] = rows[..., : ceil_div(features, self.span // field.entries)]
        return values

    @property
    def _size(self) -> int:
        return 16 * ceil_div(sum(field.size for field in self.fields.values()), 16)
