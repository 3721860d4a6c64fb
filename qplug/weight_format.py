"""A weight format as a value. Importing this imports no torch, so that a hook module can declare a format."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from qplug.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

ScaleName = Literal["fp16", "fp32", "e4m3", "power_of_two", "int6", "int8"]

_E4M3_STEPS = [*range(8), *(step << exponent for exponent in range(15) for step in range(8, 16))][:-1]
# All the finite numbers of torch's float8_e4m3fn.
E4M3 = tuple(sorted({sign * step / 512 for step in _E4M3_STEPS for sign in (1, -1)}))
_BLOCK = 256


class _ScaleType(NamedTuple):
    """A type with a `limit` counts in units of an outer scale, which makes the largest scale reach it."""

    dtype: str
    is_signed: bool = True
    limit: int | None = None


_SCALE_TYPES: dict[str, _ScaleType] = {
    "fp16": _ScaleType("float16"),
    "fp32": _ScaleType("float32"),
    "e4m3": _ScaleType("float8_e4m3fn", is_signed=False, limit=448),
    "power_of_two": _ScaleType("float8_e8m0fnu", is_signed=False),
    "int6": _ScaleType("int8", limit=31),
    "int8": _ScaleType("int8", limit=127),
}


@dataclass(frozen=True)
class WeightFormat:
    """The numbers that a weight may be: one of the levels, less a zero point, times its group's scale.

    levels: a range of integers or a rising table, of 2 to 256 numbers.
    group: how many neighbouring features share a scale, or `None` if a whole row does.
    scales: how a scale is stored. "e4m3" counts in units of one FP32 for the whole weight, and "int6" and
        "int8" in units of an FP16 for each 256 features. Those units are called the outer scales.
    zero_point: whether each group has a level of its own that stands for zero. This needs a range.
    """

    levels: range | tuple[float, ...]
    group: int | None = None
    scales: ScaleName = "fp16"
    zero_point: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.levels, range) and self.levels.step == 1):
            object.__setattr__(self, "levels", tuple(map(float, self.levels)))
        if not 2 <= len(self.levels) <= 256 or any(a >= b for a, b in itertools.pairwise(self.levels)):
            raise UsageError("give a weight format from 2 to 256 levels, in rising order")
        if self.scales not in _SCALE_TYPES:
            raise UsageError(f"scales must be one of {', '.join(_SCALE_TYPES)}, not {self.scales!r}")
        if self.group is not None and self.group < 1:
            raise UsageError(f"group must be 1 or more, or None for a whole row, not {self.group}")
        if self._has_blocks and _BLOCK % (self.group or _BLOCK + 1):
            raise UsageError(f"{self.scales} scales need a group that divides {_BLOCK}")
        if self.zero_point and not self.is_integer:
            raise UsageError("a zero point needs levels that are a range of integers")

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def is_integer(self) -> bool:
        return isinstance(self.levels, range)

    def round_(self, values: Tensor, zero_points: Tensor | None = None) -> Tensor:
        """Overwrite FP32 values, in units of their scale, with the nearest level less the zero point."""
        if not self.is_integer:
            return values.copy_(self.levels_at(self.indices_of(values)))
        if zero_points is None:
            return values.round_().clamp_(self.levels[0], self.levels[-1])
        return self.round_(values.add_(zero_points)).sub_(zero_points)

    def indices_of(self, levels: Tensor) -> Tensor:
        """The place of each level in `levels`, as uint8. This is the code that is stored."""
        import torch

        if self.is_integer:
            return (levels - self.levels[0]).to(torch.uint8)
        table = torch.tensor(self.levels, dtype=torch.float32, device=levels.device)
        return torch.bucketize(levels.float().contiguous(), (table[1:] + table[:-1]) / 2).to(torch.uint8)

    def levels_at(self, indices: Tensor) -> Tensor:
        """The levels at uint8 places: FP32 for a table, and else int8, or int16 if that needs more room."""
        import torch

        if not self.is_integer:
            return torch.tensor(self.levels, dtype=torch.float32, device=indices.device)[indices.int()]
        reach = len(self.levels) if self.zero_point else max(-self.levels[0], self.levels[-1] + 1)
        return indices.to(torch.int8 if reach <= 128 else torch.int16).add_(self.levels[0])

    def widest_scales(self, low: Tensor, high: Tensor) -> Tensor:
        """The scales at which groups with these least and greatest weights are not clipped."""
        first, last = self.levels[0], self.levels[-1]
        if self.zero_point:
            return (high.clamp(min=0) - low.clamp(max=0)) / (last - first)
        if not _SCALE_TYPES[self.scales].is_signed:
            return (low / (first or -math.inf)).maximum(high / (last or math.inf))
        # The levels may reach further on one side of zero, so the sign puts the largest weight there.
        return low.where(-low >= high, high) / (first if -first >= last else last)

    def outer_scales(self, scales: Tensor) -> Tensor | None:
        """The units [..., N, blocks] for FP32 scales [..., N, groups], or `None` if this format has none."""
        import torch

        if (limit := _SCALE_TYPES[self.scales].limit) is None:
            return None
        if not self._has_blocks:
            return (scales.amax((-2, -1), keepdim=True) / limit).expand_as(scales[..., :1])
        blocks = scales.abs().split(_BLOCK // (self.group or _BLOCK), -1)
        return (torch.stack([block.amax(-1) for block in blocks], -1) / limit).half()

    def store_scales(self, scales: Tensor, outer: Tensor | None) -> Tensor:
        """Round scales [..., N, groups] to their stored type. One of a single byte comes as uint8."""
        import torch

        kind = _SCALE_TYPES[self.scales]
        if outer is not None and kind.limit:
            scales = (scales / self._units(outer, scales)).nan_to_num(0).clamp(-kind.limit, kind.limit)
        if self.scales == "power_of_two":
            scales = scales.log2().ceil().clamp(-126, 127).exp2()
        stored = (scales.round() if self._has_blocks else scales).to(getattr(torch, kind.dtype))
        return stored.view(torch.uint8) if stored.itemsize == 1 else stored

    def load_scales(self, stored: Tensor, outer: Tensor | None) -> Tensor:
        """The floats that `store_scales` stands for."""
        import torch

        scales = stored.view(getattr(torch, _SCALE_TYPES[self.scales].dtype))
        scales = scales.float() if scales.itemsize == 1 else scales
        return scales if outer is None else scales * self._units(outer, scales)

    @property
    def _has_blocks(self) -> bool:
        return _SCALE_TYPES[self.scales].dtype == "int8"

    def _units(self, outer: Tensor, scales: Tensor) -> Tensor:
        repeats = _BLOCK // (self.group or _BLOCK) if self._has_blocks else 1
        return outer.float().repeat_interleave(repeats, -1)[..., : scales.shape[-1]]
