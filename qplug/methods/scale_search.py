"""Chooses the scale of each group of weights, in any format, by trying several and keeping the best."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug.codes import Codes
from qplug.weight_format import WeightFormat

# The search goes through this many weights at a time: few enough for a CPU's cache, or a GPU's memory.
_CPU_WEIGHTS, _GPU_WEIGHTS = 2**17, 2**25
_REFITS = 3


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
    if format.minimums:
        return _search_with_minimums(groups, format)
    widest = format.widest_scales(groups.low, groups.high)
    units = Units(format.outer_scales(widest.mT))

    def candidate(share: float) -> Grid:
        grid = Grid(_storable(widest * share, units.scales, format))
        if not format.zero_point:
            return grid
        lowest = groups.low.clamp(max=0) * share
        return grid._replace(zero_points=format.round_(format.levels[0] - lowest * grid.inverses()))

    return groups.best(map(candidate, _shares(format))), units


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
    """The multiples of a group's widest scale that are tried."""
    if format.scales == "power_of_two":
        return [1, 1 / 2]
    if format.scales.startswith("e4m3"):
        # These reach every E4M3 number nearby. A wider scale puts the largest weight among closer levels.
        return [2 ** (step / 12) for step in range(-4, 10)]
    # The fewer the levels, the more it pays to clip.
    clipped = {1: 0.7, 2: 0.6, 3: 0.45, 4: 0.3, 5: 0.15}.get(format.bits, 0.075)
    shares = [1 - clipped * step / 12 for step in range(13)]
    if format.is_integer or not format.has_signed_scales or format.levels[0] == -format.levels[-1]:
        return shares
    # An uneven table has other levels on its shorter side, so the largest weight is tried there too.
    ends = sorted(map(abs, (format.levels[0], format.levels[-1])))
    return shares + [-share * ends[1] / ends[0] for share in shares if ends[0]]


def _storable(values: Tensor, outer: Tensor | None, format: WeightFormat) -> Tensor:
    """Round scales or minimums [..., groups, N] to those that the format stores."""
    return format.load_scales(format.store_scales(values.mT, outer), outer).float().mT


def _search_with_minimums(groups: _Groups, format: WeightFormat) -> tuple[Grid, Units]:
    """Fit scales and minimums freely, and then try the storable pairs around each."""
    low = groups.low if format.has_signed_scales else groups.low.clamp(max=0)
    widest = (groups.high - low) / format.levels[-1]
    starts = (Grid(widest * share, None, -low * share) for share in _shares(format))
    free = groups.best(starts)
    for _ in range(_REFITS):
        free = groups.refit(free)
    assert free.minimums is not None
    minimums = free.minimums
    units = Units(format.outer_scales(free.scales.mT), format.outer_scales(minimums.mT))

    def around(values: Tensor, outer: Tensor | None) -> list[Tensor]:
        if outer is None:
            return [_storable(values, outer, format)]
        step = format.load_scales(torch.ones_like(values.mT, dtype=torch.uint8), outer).mT
        return [_storable(values + count * step, outer, format) for count in (0, -1, 1)]

    pairs = itertools.product(around(free.scales, units.scales), around(minimums, units.minimums))
    return groups.best(Grid(scales, None, minimums) for scales, minimums in pairs), units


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
        """The scales and the minimums that suit a grid's present levels best, by least squares."""
        assert grid.minimums is not None
        sums = [
            torch.stack([importance @ each for each in (weights, levels, levels * weights, levels.square())])
            for weights, importance, _, levels in self._rounded(grid)
        ]
        means = torch.cat(sums, 1) / self._importance.sum(-1, keepdim=True)
        weight, level, product, square = means.view(4, *self.low.shape)
        variance = square - level.square()
        scales = (product - level * weight) / variance
        minimums = scales * level - weight
        if not self._format.has_signed_scales:
            scales, minimums = scales.where(minimums >= 0, product / square), minimums.clamp(min=0)
        # A group whose weights share one level says nothing about its scale.
        is_fit = variance > 1e-3
        return Grid(scales.where(is_fit, grid.scales), None, minimums.where(is_fit, grid.minimums))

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
