"""Chooses each group's scale, and then the codes: the nearest ones, or by GPTQ (arXiv 2210.17323).

Tensors here are transposed, so that a column of the layer is contiguous.

A scale's sign puts the largest weight of its group on the side of -8, where the range is longer. The scale
with the least squared error wins, which with a Hessian is weighted by the energy of each input.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

import qplug
from qplug_kernels.int4.weight import MAX_CODE, MIN_CODE, Int4Weight, group_of

_DAMPING = 0.1
# The shares of a group's largest weight that are tried as the end of its range.
_CLIPPINGS = [1 - step / 40 for step in range(13)]
# The search goes through this many weights at a time: few enough for a CPU's cache, or a GPU's memory.
_CPU_WEIGHTS, _GPU_WEIGHTS = 2**17, 2**25


def quantize_weight(weight: Tensor, statistics: qplug.Statistics, most_group: int) -> Int4Weight:
    """Pack a weight [N, K], by GPTQ if there is a Hessian. No argument is changed."""
    features = weight.shape[1]
    group = group_of(features, most_group)
    columns = weight.detach().T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if statistics.hessian is None:
        scales = _choose_scales(columns, columns.new_ones(features), group)
        codes = _nearest(columns, _inverses(scales).repeat_interleave(group, 0)[:features]).to(torch.int8)
        return Int4Weight.pack(codes.T, scales.T.half(), group)

    # The scales are fixed before the columns are reordered, so that the groups stay contiguous.
    energy = statistics.hessian.diagonal()
    scales = _choose_scales(columns, (energy / energy.mean()).nan_to_num() + _DAMPING, group)
    order, factor = _order_and_factor(statistics.hessian, statistics.first)
    codes, places = torch.empty_like(columns), order.tolist()
    steps, inverses = scales.split(1), _inverses(scales).split(1)

    def settle(index: int, pending: Tensor) -> Tensor:
        place = places[index]
        nearest = _nearest(pending[:1], inverses[place // group], out=codes[place : place + 1])
        return torch.mul(nearest, steps[place // group])

    qplug.feed_errors_back(columns[order], factor, settle)
    return Int4Weight.pack(codes.T.to(torch.int8), scales.T.half(), group)


def _order_and_factor(hessian: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
    """The columns, strongest input first, and the factor [K, K] that feeds errors back in that order.

    Most attention goes to a sequence's first token, so an error in its value reaches every other token. It
    therefore counts as much as all other rows together, which costs them only one direction of K.
    """
    sink = hessian.new_zeros(len(hessian)) if first is None else functional.normalize(first, dim=0)
    sink = sink * hessian.trace().sqrt()
    order = hessian.diagonal().argsort(descending=True, stable=True)
    weighted = hessian[order[:, None], order].addr_(sink[order], sink[order])
    # The damping is a share of the mean diagonal, which the first token has doubled.
    return order, qplug.inverse_hessian_factor(weighted, _DAMPING / 2 if sink.any() else _DAMPING)


def _nearest(values: Tensor, inverses: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mul(values, inverses, out=out).round_().clamp_(MIN_CODE, MAX_CODE)


def _inverses(scales: Tensor) -> Tensor:
    return scales.reciprocal().masked_fill_(scales == 0, 0)


def _choose_scales(columns: Tensor, importance: Tensor, group: int) -> Tensor:
    """[groups, N] in FP32, each a number that FP16 holds. `importance` [K] weighs the squared errors."""
    missing = -len(columns) % group
    groups = functional.pad(columns, (0, 0, 0, missing)).unflatten(0, (-1, group))
    importance = functional.pad(importance, (0, missing)).view(-1, 1, group)
    count = max(1, (_CPU_WEIGHTS if columns.is_cpu else _GPU_WEIGHTS) // groups[0].numel())
    return torch.cat(
        [_search(*part) for part in zip(groups.split(count), importance.split(count), strict=True)]
    )


def _search(groups: Tensor, importance: Tensor) -> Tensor:
    """The best of the clippings for [groups, size, N] with importance [groups, 1, size]."""
    low, high = groups.aminmax(dim=1, keepdim=True)
    # The codes reach further below zero than above, so the sign puts the largest weight there.
    widest = torch.where(-low >= high, low, high) / MIN_CODE
    candidates = torch.stack([(widest * clipping).half().float() for clipping in _CLIPPINGS])
    costs = [
        importance @ _nearest(groups, _inverses(scale)).mul_(scale).sub_(groups).square_()
        for scale in candidates
    ]
    return candidates.gather(0, torch.stack(costs).argmin(0, keepdim=True))[0, :, 0]
