"""Chooses the two levels of 3-bit grids for groups of weights.

Tensors here are transposed, so that a column of the layer is contiguous: `groups` is FP32 [16, R], the 16
weights of each of R groups, and every 16 neighbouring groups form a tile. An error e in a weight *costs*
e² times its `importance` [16, 1], and keeping the weight as an outlier costs `price`.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from qplug_kernels.spqr.packing import MAX_CODE, TILE
from qplug_kernels.spqr.reference import decode_grids

_MIN_SCALE = 1e-12
_MIN_HALF = 2.0**-24
# A tile's grid spans at least this share of its largest value. Its zero point then stays small enough for a
# half to resolve `code - zero point`.
_MIN_SPAN = 1 / 16
# The best scale is usually a little smaller than the one that spans a group, and clips its extremes.
_SHRINK = 0.92
# How far from the nearest codes for a scale and a zero point the search goes.
_REACH = 2


@dataclass(frozen=True)
class Grids:
    """scale_codes, zero_codes: uint8 [R]. records: FP16 [R / 16, 4]. scales, zeros: FP32 [R], as decoded."""

    scale_codes: Tensor
    zero_codes: Tensor
    records: Tensor
    scales: Tensor
    zeros: Tensor


def encode(values: Tensor, scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codes, as floats, and what each leaves over of its value."""
    codes = torch.addcdiv(zeros, values, scales.clamp(min=_MIN_SCALE)).round_().clamp_(0, MAX_CODE)
    return codes, torch.addcmul(values, zeros - codes, scales)


def choose_grids(groups: Tensor, importance: Tensor, price: float) -> Grids:
    suspects = _suspects(groups, importance, price)
    scales, zeros = _fit(*groups.masked_fill(suspects, 0).aminmax(dim=0))
    (a, c, scale_codes), (b, d, zero_codes) = _fit_tiles(scales * _SHRINK), _fit_tiles(zeros)
    records = torch.stack([a, b, c, d], dim=-1)

    # The codes nearest to a range's own scale and zero point are often not the best, so try those around.
    steps = torch.arange(-_REACH, _REACH + 1, device=groups.device)[:, None]
    scale_codes, zero_codes = ((codes + steps).clamp_(0, MAX_CODE) for codes in (scale_codes, zero_codes))
    scales, zeros = (each.float() for each in decode_grids(scale_codes, zero_codes, records))
    best_scale, best_zero = _cheapest_pair(groups, scales, zeros, importance, price)
    return Grids(
        scale_codes.gather(0, best_scale)[0].byte(),
        zero_codes.gather(0, best_zero)[0].byte(),
        records,
        scales.gather(0, best_scale)[0],
        zeros.gather(0, best_zero)[0],
    )


def _cheapest_pair(
    groups: Tensor, scales: Tensor, zeros: Tensor, importance: Tensor, price: float
) -> tuple[Tensor, Tensor]:
    """Indices [1, R] into the candidates [C, R]. One scale is tried at a time, to stay in a CPU's cache."""
    totals = []
    for scale in scales.clamp(min=_MIN_SCALE):
        positions = groups / scale + zeros[:, None]
        errors = positions.sub_(positions.clamp(0, MAX_CODE).round_())
        totals.append(errors.square_().mul_(importance * scale.square()).clamp_(max=price).sum(1))
    best = torch.cat(totals).min(0, keepdim=True).indices
    return best // len(zeros), best % len(zeros)


def _costs(groups: Tensor, scales: Tensor, zeros: Tensor, importance: Tensor) -> Tensor:
    return encode(groups, scales, zeros)[1].square_().mul_(importance)


def _fit(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point for a range, widened to include 0: a far zero point would ruin its tile."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = (high - low) / MAX_CODE
    return scales, torch.where(scales > 0, -low / scales, MAX_CODE / 2)


def _suspects(groups: Tensor, importance: Tensor, price: float) -> Tensor:
    """The weights whose absence would save their group more than the price of an outlier.

    Only leaving out the least or the greatest changes the grid. Any other saves just its own cost.
    """
    (low, lowest), (high, highest) = groups.min(0, keepdim=True), groups.max(0, keepdim=True)
    savings = _costs(groups, *_fit(low, high), importance)
    total = savings.sum(0, keepdim=True)
    for extreme in (lowest, highest):
        rest = groups.scatter(0, extreme, 0)
        costs = _costs(rest, *_fit(*rest.aminmax(dim=0)), importance).scatter_(0, extreme, 0)
        savings.scatter_(0, extreme, total - costs.sum(0, keepdim=True))
    return savings > price


def _fit_tiles(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For values [R] of 0 or more: each tile's FP16 scale and zero point, and the values' codes."""
    tiles = values.view(-1, TILE)
    low, high = tiles.aminmax(dim=1, keepdim=True)
    scales = (torch.maximum(high - low, high * _MIN_SPAN) / MAX_CODE).clamp_(min=_MIN_HALF).half()
    zeros = (-low / scales).half()
    return scales.flatten(), zeros.flatten(), encode(tiles, scales.float(), zeros.float())[0].flatten()
