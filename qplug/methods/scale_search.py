"""Chooses the scale of each group of weights, in any format, by trying several and keeping the best."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug.codes import Codes
from qplug.weight_format import WeightFormat

# The search goes through this many weights at a time: few enough for a CPU's cache, or a GPU's memory.
_CPU_WEIGHTS, _GPU_WEIGHTS = 2**17, 2**25
# By the bits of a code, the greatest and the least multiple of a group's widest scale that the search starts
# from, and the number of starts. Few levels gain by clipping, and many by a scale that happens to fit.
_SHARES = {
    1: (1, 0.3, 5),
    2: (1.1, 0.55, 5),
    3: (1.2, 0.7, 6),
    4: (1.1, 0.85, 8),
    5: (1.12, 0.93, 8),
    6: (1.22, 0.97, 14),
}
_FINE_SHARES = (1.04, 0.99, 8)
# The other sign puts the largest weight on the levels' shorter side, which takes a wider scale.
_OTHER_SIGN = -1.12
# A start with minimums is also moved by these fractions of a level.
_SHIFTS = (0, -0.3, 0.3)


class Grid(NamedTuple):
    """The FP32 scales of some groups, their zero points and their minimums, all [..., groups, N]."""

    scales: Tensor
    zero_points: Tensor | None = None
    minimums: Tensor | None = None

    def inverses(self) -> Tensor:
        return self.scales.reciprocal().nan_to_num_(0, 0, 0)

    def pick(self, indices: Tensor, dim: int) -> Grid:
        return Grid._make(None if each is None else gather_along(each, indices, dim) for each in self)

    def levels(
        self, weights: Tensor, inverses: Tensor, format: WeightFormat, out: Tensor | None = None
    ) -> Tensor:
        """The nearest levels less their zero points. The grid and its inverses broadcast to the weights."""
        shifted = weights if self.minimums is None else weights + self.minimums
        return format.round_(torch.mul(shifted, inverses, out=out), self.zero_points)

    def weights(self, levels: Tensor) -> Tensor:
        """The weights that such levels stand for."""
        return levels * self.scales if self.minimums is None else (levels * self.scales).sub_(self.minimums)


class Units(NamedTuple):
    """A format's outer scales and outer minimums, each [..., N, blocks] if it has them."""

    scales: Tensor | None = None
    minimums: Tensor | None = None


def gather_along(values: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Do as `take_along_dim` does, which would write out an int64 index for every value that it takes."""
    shape = list(values.shape)
    shape[dim] = indices.shape[dim]
    return values.gather(dim, indices.expand(shape))


def search_scales(columns: Tensor, importance: Tensor, format: WeightFormat) -> tuple[Grid, Units]:
    """The grid with the least squared error, which the format stores exactly in the units given with it.

    `columns` is the transposed FP32 weight [..., K, N], and `importance` [..., K] weighs each input's errors.
    """
    groups = _Groups(columns, importance, format)
    low, high, middle = groups.low, groups.high, (format.levels[0] + format.levels[-1]) / 2
    if format.zero_point or (format.minimums and not format.has_signed_scales):
        low, high = low.clamp(max=0), high.clamp(min=0)
    widest, centres, shares = format.widest_scales(low, high), (low + high) / 2, _shares(format)
    # The widest group of a block gets some room to try wider scales too.
    room = math.sqrt(max(shares)) if format.block else 1
    units = Units(
        format.outer_scales(room * widest.mT),
        format.outer_scales(-room * low.mT) if format.minimums else None,
    )

    def candidate(share: float, shift: float) -> Grid:
        """Start from a grid that is centred on the group, fit it to its levels, and round it."""
        grid = Grid(widest * share)
        if format.minimums:
            grid = grid._replace(minimums=grid.scales * (middle + shift) - centres)
        elif format.zero_point:
            grid = grid._replace(zero_points=format.round_(middle - centres * grid.inverses()))
        if not format.has_coarse_scales:
            grid = groups.refit(grid)
        scales = _storable(grid.scales, units.scales, format)
        if grid.minimums is None:
            return Grid(scales, grid.zero_points)
        # The minimum makes up for the rounding of the scale, at the middle of the levels.
        minimums = grid.minimums + (scales - grid.scales) * middle
        return Grid(scales, None, _storable(minimums, units.minimums, format))

    starts = itertools.product(shares, _SHIFTS if format.minimums else (0,))
    return groups.best(itertools.starmap(candidate, starts)), units


def codes_of(levels: Tensor, grid: Grid, units: Units, format: WeightFormat) -> Codes:
    """Gather the FP32 levels [..., K, N] that were chosen on a grid, and that grid, as codes."""
    dtype = format.levels_at(levels.new_empty(0, dtype=torch.uint8)).dtype

    def stored(values: Tensor, outer: Tensor | None) -> Tensor:
        return format.load_scales(format.store_scales(values.mT, outer), outer)

    return Codes(
        levels.mT.to(dtype),
        stored(grid.scales, units.scales),
        format=format,
        zero_points=None if grid.zero_points is None else grid.zero_points.mT.to(dtype),
        outer_scales=units.scales,
        minimums=None if grid.minimums is None else stored(grid.minimums, units.minimums),
        outer_minimums=units.minimums,
    )


def _shares(format: WeightFormat) -> list[float]:
    """The multiples of a group's widest scale that the search starts from."""
    if format.scales == "power_of_two":
        return [1, 1 / 2]
    if format.has_coarse_scales:
        # These reach the E4M3 numbers nearby. A wider scale puts the largest weight among closer levels.
        return [2 ** (step / 11) for step in range(-2, 9)]
    greatest, least, count = _SHARES.get(format.bits, _FINE_SHARES)
    shares = [least + (greatest - least) * step / (count - 1) for step in range(count)]
    first, last = format.levels[0], format.levels[-1]
    is_uneven = first < 0 < last and first != -last and (format.bits <= 3 or not format.is_integer)
    if is_uneven and format.has_signed_scales and not format.zero_point:
        return shares + [share * _OTHER_SIGN for share in shares]
    return shares


def _storable(values: Tensor, outer: Tensor | None, format: WeightFormat) -> Tensor:
    """Round scales or minimums [..., groups, N] to those that the format stores."""
    return format.load_scales(format.store_scales(values.mT, outer), outer).float().mT


class _Groups:
    """A weight's groups, which tell how well a grid fits each. `low` and `high` are [..., groups, N]."""

    def __init__(self, columns: Tensor, importance: Tensor, format: WeightFormat) -> None:
        size = format.group or columns.shape[-2]
        missing = -columns.shape[-2] % size
        padded = functional.pad(columns, (0, 0, 0, missing)) if missing else columns
        groups = padded.unflatten(-2, (-1, size))
        self.low, self.high = groups.amin(-2), groups.amax(-2)
        self._format = format
        self._count = max(1, (_CPU_WEIGHTS if columns.is_cpu else _GPU_WEIGHTS) // (size * columns.shape[-1]))
        self._weights = groups.flatten(0, -3)
        self._importance = functional.pad(importance, (0, missing)).reshape(-1, 1, size)

    def best(self, grids: Iterable[Grid]) -> Grid:
        """For each group, the first of the grids with the least error."""
        best, *_ = itertools.islice(grids := iter(grids), 1)
        least = self._errors(best)
        for grid in grids:
            errors = self._errors(grid)
            wins, least = errors < least, least.fmin(errors)
            best = Grid._make(
                None if new is None or old is None else new.where(wins, old)
                for new, old in zip(grid, best, strict=True)
            )
        return best

    def refit(self, grid: Grid) -> Grid:
        """The scales, and any minimums, that suit a grid's present levels best, by least squares."""
        sums = []
        for weights, importance, _, levels in self._rounded(grid):
            linear = [] if grid.minimums is None else [importance @ weights, importance @ levels]
            sums.append(
                torch.stack([importance @ (levels * weights), importance @ levels.square_(), *linear])
            )
        means = torch.cat(sums, 1).div_(self._importance.sum(-1, keepdim=True))
        product, square, *linear = means.view(-1, *self.low.shape)
        through_zero = (product / square).where(square > 0, grid.scales)
        if grid.minimums is None:
            return Grid(through_zero, grid.zero_points)
        weight, level = linear
        variance = square - level.square()
        # A group whose weights share one level says nothing about its scale.
        scales = ((product - level * weight) / variance).where(variance > 1e-4 * square, grid.scales)
        minimums = scales * level - weight
        if not self._format.has_signed_scales:
            scales, minimums = scales.where(minimums >= 0, through_zero), minimums.clamp(min=0)
        return Grid(scales, None, minimums)

    def _errors(self, grid: Grid) -> Tensor:
        errors = [
            importance @ part.weights(levels).sub_(weights).square_()
            for weights, importance, part, levels in self._rounded(grid)
        ]
        return torch.cat(errors).view(self.low.shape)

    def _rounded(self, grid: Grid) -> Iterator[tuple[Tensor, Tensor, Grid, Tensor]]:
        """Yield some groups' weights [count, size, N] at a time, with their importance, grid and levels."""
        shape = (len(self._weights), 1, -1)
        flat = Grid._make(None if each is None else each.reshape(shape).contiguous() for each in grid)
        inverses = flat.inverses()
        for start in range(0, len(self._weights), self._count):
            span = slice(start, start + self._count)
            weights, part = self._weights[span], Grid._make(None if x is None else x[span] for x in flat)
            yield weights, self._importance[span], part, part.levels(weights, inverses[span], self._format)
