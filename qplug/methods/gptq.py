"""Rounds a weight to any format: to the nearest levels, or by GPTQ (arXiv 2210.17323).

Tensors here are transposed, so that a column of the layer is contiguous.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor
from torch.nn import functional

from qplug.codes import Codes
from qplug.methods.aiming import aim_
from qplug.methods.error_feedback import feed_errors_back
from qplug.methods.hessian import inverse_hessian_factor
from qplug.methods.scale_search import Grid, Units, codes_of, gather_along, search_scales
from qplug.records import Statistics
from qplug.weight_format import WeightFormat

_DAMPING = 0.1
# The scales of this many columns are looked up at a time, which spares each column a kernel launch.
_RUN = 128
# So many of a layer's outputs are rounded in several ways, where the scales are coarse.
_RETRIED = 8


def round_weight(
    weight: Tensor, format: WeightFormat, statistics: Statistics | None = None, *, aimed: bool = False
) -> Codes:
    """Choose the scales and then the levels of a weight [N, K], by GPTQ if the statistics have a Hessian.

    If `aimed`, the weight is first moved against the statistics' drift, and the scales favour the inputs
    whose errors GPTQ cannot pass on.

    Stacked experts [E, N, K] are rounded side by side, and their statistics have that axis in front too.
    No argument is changed.
    """
    columns = weight.detach().mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    features = weight.shape[-1]
    group = format.group or features
    if statistics is None or statistics.hessian is None:
        grid, units = search_scales(columns, columns.new_ones(columns.shape[:-1]), format)
        each = _of_columns(
            grid, torch.arange(features, device=weight.device).expand(columns.shape[:-1]), group
        )
        values = each.levels(columns, each.inverses(), format, out=columns)
    else:
        # The scales are fixed before the columns are reordered, so that the groups stay contiguous.
        energy = statistics.hessian.diagonal(dim1=-2, dim2=-1)
        importance = (energy / energy.mean(-1, keepdim=True)).nan_to_num() + _DAMPING
        order, factor = _order_and_factor(statistics.hessian, statistics.first)
        if aimed:
            importance = _left_after_feedback(importance, order, factor)
            if statistics.drift is not None:
                aim_(columns, statistics.drift, order, factor)
        grid, units = search_scales(columns, importance, format)
        if aimed and format.has_coarse_scales:
            values, grid = _sweep_with_retries(
                columns, weight, grid, units, format, statistics.hessian, order, factor
            )
        else:
            values = _sweep(columns, grid, format, order, factor)
    return codes_of(values, grid, units, format)


def _left_after_feedback(importance: Tensor, order: Tensor, factor: Tensor) -> Tensor:
    """[..., K], halfway on a log scale to the part of an input's energy that later ones cannot stand for."""
    left = torch.empty_like(importance).scatter_(-1, order, factor.diagonal(dim1=-2, dim2=-1).reciprocal())
    return importance.sqrt() * left / left.mean(-1, keepdim=True)


def _of_columns(grid: Grid, columns: Tensor, group: int) -> Grid:
    """The grid with a row for each of the columns [..., count]."""
    return grid.pick((columns // group)[..., None], -2)


def _sweep(columns: Tensor, grid: Grid, format: WeightFormat, order: Tensor, factor: Tensor) -> Tensor:
    """Overwrite the columns [..., K, N] with their levels, which are chosen in the given order."""
    ordered = gather_along(columns, order[..., None], -2)

    @functools.lru_cache(maxsize=1)
    def run_from(start: int) -> list[tuple[Tensor, Tensor, Grid]]:
        run = _of_columns(grid, order[..., start : start + _RUN], format.group or order.shape[-1])
        fields = (itertools.repeat(None) if each is None else each.split(1, -2) for each in run)
        levels, inverses = columns[..., start : start + _RUN, :].split(1, -2), run.inverses().split(1, -2)
        return list(zip(levels, inverses, map(Grid, *fields), strict=True))

    def settle(index: int, pending: Tensor) -> Tensor:
        levels, inverses, own = run_from(index - index % _RUN)[index % _RUN]
        return own.weights(own.levels(pending[..., :1, :], inverses, format, out=levels))

    feed_errors_back(ordered, factor, settle)
    return ordered.scatter_(-2, order[..., None].expand_as(columns), columns)


def _sweep_with_retries(
    columns: Tensor,
    unmoved: Tensor,
    grid: Grid,
    units: Units,
    format: WeightFormat,
    hessian: Tensor,
    order: Tensor,
    factor: Tensor,
) -> tuple[Tensor, Grid]:
    """Do as `_sweep` does, but round the loudest outputs in several ways, and keep the best of each.

    A few huge weights make the first token's huge activations. Coarse scales cannot be fitted to those, and
    feedback may find no room for their errors. So those outputs also try doubled scales, and their `unmoved`
    weights [..., N, K].
    """
    outputs, energy = columns.shape[-1], hessian.diagonal(dim1=-2, dim2=-1)[..., None, :]
    loudest = (energy @ columns.square()).topk(min(_RETRIED, outputs)).indices
    wanted, own = gather_along(columns, loudest, -1), grid.pick(loudest, -1)
    outer = None if units.scales is None else gather_along(units.scales, loudest.mT, -2)
    doubled = own._replace(
        scales=format.load_scales(format.store_scales(2 * own.scales.mT, outer), outer).float().mT
    )
    before = gather_along(unmoved.detach().mT, loudest, -1).float()
    grids = zip(grid, doubled, own, doubled, strict=True)
    wide = Grid._make(
        None if parts[0] is None else torch.cat([each for each in parts if each is not None], -1)
        for parts in grids
    )
    levels = _sweep(torch.cat([columns, wanted, before, before], -1), wide, format, order, factor)

    further = torch.arange(outputs, levels.shape[-1], device=levels.device).view(3, -1)
    tried = torch.cat([loudest, further.expand(*loudest.shape[:-2], 3, -1)], -2)
    places = tried.flatten(-2)[..., None, :]
    features = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    each = _of_columns(wide.pick(places, -1), features, format.group or order.shape[-1])
    errors = each.weights(gather_along(levels, places, -1)) - wanted.tile(4)
    losses = (errors * (hessian @ errors + _DAMPING * energy.mean(-1, keepdim=True) * errors)).sum(-2)
    best = tried.gather(-2, losses.view_as(tried).argmin(-2, keepdim=True))
    kept = (
        torch.arange(outputs, device=levels.device).expand(*loudest.shape[:-1], -1).scatter(-1, loudest, best)
    )
    return gather_along(levels, kept, -1), wide.pick(kept, -1)


def _order_and_factor(hessian: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
    """The columns [..., K], strongest input first, and the factor that feeds errors back in that order.

    Most attention goes to a sequence's first token, so an error in its value reaches every other token. It
    therefore counts as much as all other rows together, which costs them only one direction of K.
    """
    if hessian.ndim > 2:
        # One matrix of this size fills a GPU, whose batched solvers are made for small ones.
        each = [
            _order_and_factor(own, None if first is None else first[at]) for at, own in enumerate(hessian)
        ]
        return torch.stack([order for order, _ in each]), torch.stack([factor for _, factor in each])
    energy = hessian.diagonal()
    order = energy.argsort(descending=True, stable=True)
    weighted = hessian.index_select(0, order).index_select(1, order)
    if first is None or not (first.any() and energy.any()):
        return order, inverse_hessian_factor(weighted, _DAMPING)
    total = energy.double().sum(-1, keepdim=True).float()
    sink = (functional.normalize(first, dim=-1) * total.sqrt())[order]
    # The damping is a share of the mean diagonal, which the first token has doubled.
    return order, inverse_hessian_factor(weighted.addcmul_(sink[:, None], sink), _DAMPING / 2)
