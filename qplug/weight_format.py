"""A weight format as a value. Importing this imports no torch, so that a hook module can declare a format."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from qplug.errors import UsageError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ScaleName = Literal[
    "fp16", "bf16", "fp32", "e4m3", "e4m3_divided", "power_of_two", "uint4", "uint6", "int6", "int8"
]

_E4M3_STEPS = [*range(8), *(step << exponent for exponent in range(15) for step in range(8, 16))][:-1]
# All the finite numbers of torch's float8_e4m3fn.
E4M3 = tuple(sorted({sign * step / 512 for step in _E4M3_STEPS for sign in (1, -1)}))
_BLOCK = 256
# In this unit E4M3 scales suit 4-bit weights from 0.001 to 21, so nearly all layers can share it, as those
# that a server fuses must. A weight whose largest scale is under the least number of units gets its own.
_USUAL_E4M3_UNIT, _MIN_E4M3_UNITS = 2.0**-7, 2.0**-3


class _ScaleType(NamedTuple):
    """A type with `limits`, its least and its greatest number, counts in units of an outer scale."""

    dtype: str
    bits: int
    is_signed: bool = True
    limits: tuple[int, int] | None = None


_SCALE_TYPES: dict[str, _ScaleType] = {
    "fp16": _ScaleType("float16", 16),
    "bf16": _ScaleType("bfloat16", 16),
    "fp32": _ScaleType("float32", 32),
    "e4m3": _ScaleType("float8_e4m3fn", 8, False, (0, 448)),
    "e4m3_divided": _ScaleType("float8_e4m3fn", 8, False, (0, 448)),
    "power_of_two": _ScaleType("float8_e8m0fnu", 8, False),
    "uint4": _ScaleType("int8", 4, False, (0, 15)),
    "uint6": _ScaleType("int8", 6, False, (0, 63)),
    "int6": _ScaleType("int8", 6, True, (-32, 31)),
    "int8": _ScaleType("int8", 8, True, (-128, 127)),
}


@dataclass(frozen=True)
class WeightFormat:
    """The numbers that a weight may be: a level less a zero point, times its group's scale, less a minimum.

    levels: a range of integers or a rising table, of 2 to 256 numbers.
    group: how many neighbouring features share a scale, or `None` if a whole row does.
    scales: how a scale is stored. "e4m3" counts in units of one FP32 for the whole weight, "e4m3_divided" is
        divided by that number, and the integer types count in units of an FP16 for each 256 features. Those
        numbers are called the outer scales.
    zero_point: whether each group has a level of its own that stands for zero. This needs a range.
    minimums: whether each group has a number that is subtracted last. It is stored as the scales are, in
        outer units of its own. This needs a range that starts at 0.
    """

    levels: range | tuple[float, ...]
    group: int | None = None
    scales: ScaleName = "fp16"
    zero_point: bool = False
    minimums: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.levels, range) and self.levels.step == 1):
            object.__setattr__(self, "levels", tuple(map(float, self.levels)))
        if not 2 <= len(self.levels) <= 256 or any(a >= b for a, b in itertools.pairwise(self.levels)):
            raise UsageError("give a weight format from 2 to 256 levels, in rising order")
        if self.scales not in _SCALE_TYPES:
            raise UsageError(f"scales must be one of {', '.join(_SCALE_TYPES)}, not {self.scales!r}")
        if self.group is not None and self.group < 1:
            raise UsageError(f"group must be 1 or more, or None for a whole row, not {self.group}")
        if self.block and self.block % (self.group or self.block + 1):
            raise UsageError(f"{self.scales} scales need a group that divides {self.block}")
        if self.zero_point and not self.is_integer:
            raise UsageError("a zero point needs levels that are a range of integers")
        if self.minimums and (self.zero_point or not self.is_integer or self.levels[0]):
            raise UsageError("minimums need levels that are a range from 0, and no zero point")
        if self.minimums and self.scale_bits <= 8 and not self.block:
            raise UsageError(f"minimums cannot be stored as {self.scales}; use floats or integers")

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def scale_bits(self) -> int:
        return _SCALE_TYPES[self.scales].bits

    @property
    def has_coarse_scales(self) -> bool:
        """Whether so few scales come into question for a group that none can be fitted to its weights."""
        return self.scale_bits == 8 and not self.block

    @property
    def has_signed_scales(self) -> bool:
        return _SCALE_TYPES[self.scales].is_signed

    @property
    def block(self) -> int | None:
        """How many features share an outer scale, if the scales are integers."""
        return _BLOCK if _SCALE_TYPES[self.scales].dtype == "int8" else None

    @property
    def is_integer(self) -> bool:
        return isinstance(self.levels, range)

    def bits_per_weight(self, features: int) -> float:
        """The bits that a layer stores for a row, over its features. A zero point takes a byte."""
        groups = math.ceil(features / (self.group or features))
        has_outer = _SCALE_TYPES[self.scales].limits is not None
        outer = 16 * math.ceil(features / self.block) if self.block else 32 * has_outer
        scales = (groups * self.scale_bits + outer) * (1 + self.minimums)
        return self.bits + (scales + 8 * groups * self.zero_point) / features

    def round_(self, values: Tensor, zero_points: Tensor | None = None) -> Tensor:
        """Overwrite FP32 values, in units of their scale, with the nearest level less the zero point."""
        import torch

        if not self.is_integer:
            if (nearest := _table(self.levels, values.device).by_high_bits) is None:
                return values.copy_(self.levels_at(self.indices_of(values)))
            high_bits = (values.view(torch.int32) >> 16).add_(2**15)
            return values.copy_(nearest.index_select(0, high_bits.flatten()).view(values.shape))
        if zero_points is None:
            return values.round_().clamp_(self.levels[0], self.levels[-1])
        return self.round_(values.add_(zero_points)).sub_(zero_points)

    def indices_of(self, levels: Tensor) -> Tensor:
        """The place of each level in `levels`, as uint8. This is the code that is stored."""
        import torch

        if self.is_integer:
            return (levels - self.levels[0]).to(torch.uint8)
        midpoints = _table(self.levels, levels.device).midpoints
        return torch.bucketize(levels.float().contiguous(), midpoints, out_int32=True).to(torch.uint8)

    def levels_at(self, indices: Tensor) -> Tensor:
        """The levels at uint8 places: FP32 for a table, and else int8, or int16 if that needs more room."""
        import torch

        if not self.is_integer:
            levels = _table(self.levels, indices.device).levels
            return levels.index_select(0, indices.int().flatten()).view(indices.shape)
        reach = len(self.levels) if self.zero_point else max(-self.levels[0], self.levels[-1] + 1)
        return indices.to(torch.int8 if reach <= 128 else torch.int16).add_(self.levels[0])

    def widest_scales(self, low: Tensor, high: Tensor) -> Tensor:
        """The scales at which groups with these least and greatest weights are not clipped."""
        first, last = self.levels[0], self.levels[-1]
        if self.zero_point or self.minimums:
            return (high - low) / (last - first)
        if not self.has_signed_scales:
            return (low / (first or -math.inf)).maximum(high / (last or math.inf))
        # The levels may reach further on one side of zero, so the sign puts the largest weight there.
        return low.where(-low >= high, high) / (first if -first >= last else last)

    def outer_scales(self, scales: Tensor) -> Tensor | None:
        """The units [..., N, blocks] for FP32 scales or minimums [..., N, groups], if this format has any."""
        import torch

        if (limits := _SCALE_TYPES[self.scales].limits) is None:
            return None
        if self.block is None:
            # A power of two multiplies and divides exactly, so every runtime decodes the same weights.
            largest = scales.amax((-2, -1), keepdim=True)
            units = largest / _USUAL_E4M3_UNIT
            is_usual = (largest == 0) | (units >= _MIN_E4M3_UNITS) & (units <= limits[1])
            unit = _power_of_two(2 * largest / limits[1]).float().masked_fill_(is_usual, _USUAL_E4M3_UNIT)
            return (unit if self.scales == "e4m3" else unit.reciprocal()).expand_as(scales[..., :1])
        count = self.block // (self.group or self.block)
        blocks = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % count)).unflatten(-1, (-1, count))
        low, high = blocks.aminmax(dim=-1)
        unit = low.where(-low >= high, high) / limits[0] if limits[0] else high / limits[1]
        # Small units are subnormal in FP16, where rounding down would clip the largest scale by much.
        return torch.add(unit, unit.sign(), alpha=2**-25).half()

    def store_scales(self, scales: Tensor, outer: Tensor | None) -> Tensor:
        """Round scales or minimums [..., N, groups] to their stored type. A single byte comes as uint8."""
        import torch

        kind = _SCALE_TYPES[self.scales]
        if outer is not None and kind.limits:
            units = self._for_each_group(outer, scales)
            scales = scales * units if self.scales == "e4m3_divided" else scales / units
            scales = scales.nan_to_num(0).clamp(*kind.limits)
        if self.scales == "power_of_two":
            scales = _power_of_two(scales)
        stored = (scales.round() if self.block else scales).to(getattr(torch, kind.dtype))
        return stored.view(torch.uint8) if stored.itemsize == 1 else stored

    def load_scales(self, stored: Tensor, outer: Tensor | None) -> Tensor:
        """The floats that `store_scales` stands for."""
        import torch

        scales = stored.view(getattr(torch, _SCALE_TYPES[self.scales].dtype))
        scales = scales.float() if scales.itemsize == 1 else scales
        if outer is None:
            return scales
        units = self._for_each_group(outer, scales)
        return scales / units if self.scales == "e4m3_divided" else scales * units

    def _for_each_group(self, outer: Tensor, scales: Tensor) -> Tensor:
        repeats = self.block // (self.group or self.block) if self.block else 1
        return outer.float().repeat_interleave(repeats, -1)[..., : scales.shape[-1]]


class _Table(NamedTuple):
    """`by_high_bits` has the level for each signed upper half of an FP32, if that half decides it.

    One look-up there is several times quicker than a search among the midpoints.
    """

    levels: Tensor
    midpoints: Tensor
    by_high_bits: Tensor | None


@functools.cache
def _table(levels: tuple[float, ...], device: torch.device) -> _Table:
    """GPTQ rounds column by column, and would otherwise copy the levels to the GPU for each."""
    import torch

    table = torch.tensor(levels, dtype=torch.float32, device="cpu")
    midpoints = (table[1:] + table[:-1]) / 2
    if not torch.equal(midpoints.bfloat16().float(), midpoints):
        return _Table(table.to(device), midpoints.to(device), None)
    numbers = (torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu") << 16 | 1).view(torch.float32)
    nearest = table[torch.bucketize(numbers, midpoints)]
    return _Table(table.to(device), midpoints.to(device), nearest.to(device))


def _power_of_two(values: Tensor) -> Tensor:
    """Round FP32 values up to float8_e8m0fnu, whose byte is an FP32's exponent, and 0 for 2^-127."""
    import torch

    exponents = (values.float().view(torch.int32) + (2**23 - 1) >> 23).clamp_(max=254)
    return exponents.masked_fill_(values <= 2.0**-127, 0).to(torch.uint8).view(torch.float8_e8m0fnu)
