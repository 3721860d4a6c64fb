"""Turns `qplug.Codes` into the blocks of GGML's types and back, without changing a weight."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

import qplug
from qplug_export import fp4

# A type also holds the narrower integers, and the longer groups, of its own kind. The smallest comes first.
_WIDER = (Kind.Q4_0, Kind.Q4_1, Kind.Q5_0, Kind.Q5_1, Kind.Q8_0)
_E4M3_NAN = 0x7F


class _Bits(NamedTuple):
    """A stretch of a block, with `width` bits, from the bit `lowest` up, of the `length` bytes of a field.

    The numbers that share a stored byte are `apart` places apart in the field, and the first is the lowest.
    """

    field: str
    length: int
    width: int = 8
    apart: int = 1
    lowest: int = 0

    @property
    def size(self) -> int:
        return self.length * self.width // 8

    def pack(self, field: Tensor) -> Tensor:
        numbers = (field >> self.lowest & 2**self.width - 1).unflatten(-1, (-1, 8 // self.width, self.apart))
        shifted: list[Tensor] = [each << place * self.width for place, each in enumerate(numbers.unbind(-2))]
        return sum(shifted[1:], shifted[0]).flatten(-2)

    def unpack(self, stretch: Tensor) -> Tensor:
        runs = stretch.unflatten(-1, (-1, self.apart))
        numbers = torch.stack([runs >> shift & 2**self.width - 1 for shift in range(0, 8, self.width)], -2)
        return numbers.flatten(-3) << self.lowest


class _SixBitPairs:
    """The stretch in which Q4_K and Q5_K have 8 scales and 8 minimums.

    The first four of each take a byte apiece, whose spare bits are the highest of the last four. The low bits
    of those follow.
    """

    field, size = "scales", 12

    def pack(self, field: Tensor) -> Tensor:
        early, late = field.unflatten(-1, (2, 2, 4)).unbind(-2)
        low = _Bits("", 8, 4, 4).pack(late.flatten(-2))
        return torch.cat([(early | late >> 4 << 6).flatten(-2), low], -1)

    def unpack(self, stretch: Tensor) -> Tensor:
        early, low = stretch.split(8, -1)
        late = _Bits("", 8, 4, 4).unpack(low) | early >> 6 << 4
        return torch.stack([each.unflatten(-1, (2, 4)) for each in (early & 63, late)], -2).flatten(-3)


# The field "scales" has a block's scales and then its minimums, and "units" has their FP16 units likewise.
_NIBBLES, _FIFTH_BITS = _Bits("codes", 32, 4, 16), _Bits("codes", 32, 1, 1, lowest=4)
_LAYOUTS: Mapping[Kind, tuple[_Bits | _SixBitPairs, ...]] = {
    Kind.Q4_0: (_Bits("scales", 2), _NIBBLES),
    Kind.Q4_1: (_Bits("scales", 4), _NIBBLES),
    Kind.Q5_0: (_Bits("scales", 2), _FIFTH_BITS, _NIBBLES),
    Kind.Q5_1: (_Bits("scales", 4), _FIFTH_BITS, _NIBBLES),
    Kind.Q8_0: (_Bits("scales", 2), _Bits("codes", 32)),
    Kind.Q2_K: (_Bits("scales", 32, 4, 16), _Bits("codes", 256, 2, 32), _Bits("units", 4)),
    Kind.Q3_K: (
        _Bits("codes", 256, 1, 32, lowest=2),
        _Bits("codes", 256, 2, 32),
        _Bits("scales", 16, 4, 8),
        _Bits("scales", 16, 2, 4, lowest=4),
        _Bits("units", 2),
    ),
    Kind.Q4_K: (_Bits("units", 4), _SixBitPairs(), _Bits("codes", 256, 4, 32)),
    Kind.Q5_K: (
        _Bits("units", 4),
        _SixBitPairs(),
        _Bits("codes", 256, 1, 32, lowest=4),
        _Bits("codes", 256, 4, 32),
    ),
    Kind.Q6_K: (
        _Bits("codes", 256, 4, 64),
        _Bits("codes", 256, 2, 32, lowest=4),
        _Bits("scales", 16),
        _Bits("units", 2),
    ),
    Kind.IQ4_NL: (_Bits("scales", 2), _NIBBLES),
    Kind.IQ4_XS: (
        _Bits("units", 2),
        _Bits("scales", 8, 2, lowest=4),
        _Bits("scales", 8, 4),
        _Bits("codes", 256, 4, 16),
    ),
    Kind.MXFP4: (_Bits("scales", 1), _NIBBLES),
    Kind.NVFP4: (_Bits("scales", 4), _Bits("codes", 64, 4, 8)),
}
FORMATS: Mapping[Kind, qplug.WeightFormat] = {kind: qplug.KNOWN_FORMATS[kind.name] for kind in _LAYOUTS}


def type_of(format: qplug.WeightFormat) -> Kind | None:
    """The smallest type that holds a format, if its blocks divide the width and the scales fit in FP16.

    Zero points take a type with one more bit. Q4_1 would round their products with the scales.
    """
    plain = replace(format, scales="e4m3") if format.scales == "e4m3_divided" else format
    if exact := [kind for kind, own in FORMATS.items() if own == plain]:
        return exact[0]
    if not format.is_integer or format.scale_bits <= 8 or (format.group or 32) % 32:
        return None
    low, high = format.levels[0], format.levels[-1]
    low, high = (low - high, high - low) if format.zero_point else (low, high)
    alike = (kind for kind in _WIDER if FORMATS[kind].minimums == format.minimums)
    return next(
        (kind for kind in alike if low in FORMATS[kind].levels and high in FORMATS[kind].levels), None
    )


def row_bytes(format: qplug.WeightFormat, features: int) -> int | None:
    """The bytes that a row takes, or `None` if no type holds the format at this width."""
    if (kind := type_of(format)) is None:
        return None
    block, size = GGML_QUANT_SIZES[kind]
    return None if features % block else features // block * size


def to_blocks(codes: qplug.Codes) -> tuple[Tensor, Kind]:
    """Give uint8 [..., N, bytes of a row] and their type. Raises `FormatError` if a weight would change.

    NVFP4's blocks leave out `fp4.global_scale`, which the file has as a tensor of its own.
    """
    kind, features = type_of(codes.format), codes.values.shape[-1]
    if kind is None or row_bytes(codes.format, features) is None:
        raise qplug.FormatError(f"it has no type for this number format in rows of {features}")
    if kind in _WIDER:
        codes = _widened(codes, FORMATS[kind])
    format, blocks = codes.format, features // GGML_QUANT_SIZES[kind][0]
    scales = [format.store_scales(codes.scales, codes.outer_scales)]
    if codes.minimums is not None:
        # The types without units add their minimum, and the others subtract it.
        signed = codes.minimums if format.block else -codes.minimums
        scales.append(format.store_scales(signed, codes.outer_minimums))
    places = fp4.bits_of(codes.indices()) if format.levels == qplug.E2M1 else codes.indices()
    units = [each for each in (codes.outer_scales, codes.outer_minimums) if each is not None and format.block]
    fields = {
        name: torch.cat([_as_bytes(each).unflatten(-1, (blocks, -1)) for each in parts], -1)
        + _offset(format, name)
        for name, parts in {"codes": [places], "scales": scales, "units": units}.items()
        if parts
    }
    return torch.cat([part.pack(fields[part.field]) for part in _LAYOUTS[kind]], -1).flatten(-2), kind


def from_blocks(rows: Tensor, kind: Kind, global_scale: Tensor | None = None) -> qplug.Codes:
    """Read uint8 [..., N, bytes of a row]. NVFP4's `global_scale` is [1], or [E] for stacked experts."""
    if kind not in FORMATS:
        raise qplug.FormatError(f"no weight format holds the type {kind.name}")
    format, layout, size = FORMATS[kind], _LAYOUTS[kind], GGML_QUANT_SIZES[kind][1]
    if rows.dtype != torch.uint8 or rows.ndim < 2 or rows.shape[-1] % size or not rows.numel():
        raise qplug.FormatError(f"{rows.dtype} {list(rows.shape)} are not rows of {kind.name} blocks")
    stretches = rows.unflatten(-1, (-1, size)).split([part.size for part in layout], -1)
    found = collections.defaultdict(list)
    for part, stretch in zip(layout, stretches, strict=True):
        found[part.field].append(part.unpack(stretch))
    fields = {name: sum(parts[1:], parts[0]) - _offset(format, name) for name, parts in found.items()}

    def halves(name: str, dtype: torch.dtype) -> list[Tensor]:
        """The field's part for the scales, and that for the minimums if there are any."""
        return [
            _as_bytes(each.flatten(-2)).view(dtype) for each in fields[name].chunk(1 + format.minimums, -1)
        ]

    stored = halves("scales", torch.float16 if format.scales == "fp16" else torch.uint8)
    units: list[Tensor | None] = [*halves("units", torch.float16)] if format.block else [None, None]
    if kind == Kind.NVFP4:
        # GGML ignores the sign, and reads NaN as zero.
        stored = [(stored[0] & _E4M3_NAN) % _E4M3_NAN]
        unit = torch.ones(1) if global_scale is None else global_scale.float()
        units[0] = unit.to(rows.device).view(-1, *[1] * (rows.ndim - 1)).expand(*rows.shape[:-1], 1)
    places = fields["codes"].flatten(-2)
    values = format.levels_at(fp4.places_of(places) if format.levels == qplug.E2M1 else places)
    codes = qplug.Codes(values, format.load_scales(stored[0], units[0]), format=format, outer_scales=units[0])
    if format.minimums:
        minimums = format.load_scales(stored[1], units[1])
        codes.minimums, codes.outer_minimums = minimums if format.block else -minimums, units[1]
    return codes


def _widened(codes: qplug.Codes, format: qplug.WeightFormat) -> qplug.Codes:
    codes = codes.regroup(format.group)
    for numbers in (codes.scales, codes.minimums):
        if numbers is not None and not torch.equal(numbers.half().float(), numbers.float()):
            raise qplug.FormatError("its scales are FP16, which cannot hold these exactly")
    return replace(codes, format=format, zero_points=None)


def _offset(format: qplug.WeightFormat, field: str) -> int:
    """What GGML adds to a byte. It stores 8-bit codes with a sign, and 6-bit scales without one."""
    if field == "codes":
        return 128 * (format.bits == 8)
    return 32 * (field == "scales" and format.scales == "int6")


def _as_bytes(tensor: Tensor) -> Tensor:
    # An axis of length 1 may have any stride, which a view as another type refuses.
    return tensor.contiguous().view(-1).view(torch.uint8).view(*tensor.shape[:-1], -1)
