"""Chooses the scale of each group of weights, in any format, by trying several that clip its largest ones."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug.weight_format import WeightFormat

# These are the shares of a group's range that are tried.
_CLIPPINGS = [1 - step / 40 for step in range(13)]
# The search goes through this many weights at a time: few enough for a CPU's cache, or a GPU's memory.
_CPU_WEIGHTS, _GPU_WEIGHTS = 2**17, 2**25


class Grid(NamedTuple):
    """The FP32 scales of some groups and their zero points, both [..., groups, N]."""

    scales: Tensor
    zero_points: Tensor | None

    def inverses(self) -> Tensor:
        return self.scales.reciprocal().masked_fill_(self.scales == 0, 0)

    def pick(self, indices: Tensor, dim: int) -> Grid:
        zero_points = None if self.zero_points is None else gather_along(self.zero_points, indices, dim)
        return Grid(gather_along(self.scales, indices, dim), zero_points)


def gather_along(values: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Do as `take_along_dim` does, which would write out an int64 index for every value that it takes."""
    shape = list(values.shape)
    shape[dim] = indices.shape[dim]
    return values.gather(dim, indices.expand(shape))


def search_scales(columns: Tensor, importance: Tensor, format: WeightFormat) -> tuple[Grid, Tensor | None]:
    """The grid with the least squared error, and the format's outer scales [..., N, blocks] if it has any.

    `columns` is the transposed FP32 weight [..., K, N], and `importance` [..., K] weighs each input's errors.
    """
    size = format.group or columns.shape[-2]
    missing = -columns.shape[-2] % size
    groups = functional.pad(columns, (0, 0, 0, missing)).unflatten(-2, (-1, size))
    low, high = groups.aminmax(dim=-2)
    widest = format.widest_scales(low, high).mT
    outer = format.outer_scales(widest)

    groups, importance = groups.flatten(0, -3), functional.pad(importance, (0, missing)).view(-1, 1, size)
    stored = [format.store_scales(widest * clipping, outer) for clipping in _CLIPPINGS]
    tried = Grid(torch.stack([format.load_scales(each, outer).float().mT for each in stored]), None)
    if format.zero_point:
        lowest = torch.stack([low.clamp(max=0) * clipping for clipping in _CLIPPINGS])
        tried = tried._replace(zero_points=format.round_(format.levels[0] - lowest * tried.inverses()))

    # Each becomes [clippings, all groups, 1, N].
    scales, inverses, zero_points = (
        None if each is None else each.flatten(1, -2)[:, :, None]
        for each in (tried.scales, tried.inverses(), tried.zero_points)
    )
    assert scales is not None and inverses is not None

    def cost(clipping: int, part: slice) -> Tensor:
        shift = None if zero_points is None else zero_points[clipping, part]
        rounded = format.round_(groups[part] * inverses[clipping, part], shift)
        return importance[part] @ rounded.mul_(scales[clipping, part]).sub_(groups[part]).square_()

    count = max(1, (_CPU_WEIGHTS if columns.is_cpu else _GPU_WEIGHTS) // groups[0].numel())
    parts = [slice(start, start + count) for start in range(0, len(groups), count)]
    best = [torch.stack([cost(each, part) for each in range(len(_CLIPPINGS))]).argmin(0) for part in parts]
    chosen = tried.pick(torch.cat(best).view(1, *low.shape), 0)
    return Grid(chosen.scales[0], None if chosen.zero_points is None else chosen.zero_points[0]), outer
