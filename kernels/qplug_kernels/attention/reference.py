"""The arithmetic of 8-bit attention in plain torch, for any device.

Keys and values are taken in tiles of 128, and each sum over a head or a tile is an exact integer.

- The keys lose their mean, which moves all of a query's scores alike. Queries and keys are then rotated as
  a `dense` layer's inputs are. Each query has a scale, and each tile of keys has one.
- The values lose their mean too, and each channel is divided by its spread. Each tile has a scale.
- A query's weights within a tile are unsigned codes, of which the largest is 255. So a tile of small weights
  is as exact as any other, however many keys there are. The divisor is the sum of the rounded weights.

Any mean or spread would give the same result but for rounding, so they come from a sample of the tokens.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qplug_kernels.int8.reference import quantize_groups
from qplug_kernels.int8.rotation import rotate
from qplug_kernels.int8.weights import MIN_PEAK
from qplug_kernels.runtime.params import ceil_div

TILE = 128
_MAX_WEIGHT = 255
# A channel that is still in the sample may not be so elsewhere, and would then use up its tiles' range.
_MIN_SPREAD_SHARE = 1 / 8
# Bounds the scores that are held at once.
_SCORE_ELEMENTS = 2**21


class _RoundedHead(NamedTuple):
    """The codes are float32 [tiles, 128, D], with float32 [tiles, 1, 1] scales. The last two are [D]."""

    keys: Tensor
    key_scales: Tensor
    values: Tensor
    value_scales: Tensor
    value_mean: Tensor
    value_spread: Tensor


def empty_output(query: Tensor) -> Tensor:
    """Make a [B, H, L, D] whose heads lie side by side in memory, as the projection after it reads them."""
    batch, heads, tokens, width = query.shape
    return query.new_empty(batch, tokens, heads, width).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend from [B, H, L, D] over keys and values of [B, G, S, D], where G divides H and 64 divides D."""
    output, keys = empty_output(query), key.shape[2]
    sharing, rows = query.shape[1] // key.shape[1], max(_SCORE_ELEMENTS // keys, 1)
    with torch.autocast(query.device.type, enabled=False):
        for sample in range(len(query)):
            for head in range(query.shape[1]):
                if head % sharing == 0:
                    rounded = _round_head(key[sample, head // sharing], value[sample, head // sharing])
                pairs = zip(query[sample, head].split(rows), output[sample, head].split(rows), strict=True)
                for queries, results in pairs:
                    results.copy_(_attend_rows(queries, rounded, keys, scale))
    return output


def _round_head(key: Tensor, value: Tensor) -> _RoundedHead:
    """Round one head's [S, D]. The last token fills up the last tile, whose peaks it leaves as they are."""
    count, device = len(key), key.device
    sample = torch.arange(TILE, device=device) * count // TILE
    tiles = torch.arange(ceil_div(count, TILE) * TILE, device=device).clamp_(max=count - 1).view(-1, TILE)
    key, value = key.float(), value.float()
    keys, key_scales = quantize_groups(rotate(key[tiles] - key[sample].mean(0)))
    mean = value[sample].mean(0)
    spread = (value[sample] - mean).abs().mean(0)
    spread = torch.maximum(spread, spread.mean() * _MIN_SPREAD_SHARE)
    spread = torch.where(spread > MIN_PEAK, spread, 1.0)
    values, value_scales = quantize_groups((value[tiles] - mean) / spread)
    return _RoundedHead(keys.float(), key_scales, values.float(), value_scales, mean, spread)


def _attend_rows(queries: Tensor, head: _RoundedHead, keys: int, scale: float) -> Tensor:
    """Give the float32 results of [M, D]. Scores and weights are [tiles, M, 128], and exponents are of 2."""
    codes, query_scales = quantize_groups(rotate(queries.float() * (scale / math.log(2))))
    scores = codes.float() @ head.keys.mT
    step, top = query_scales * head.key_scales, scores.amax(2, keepdim=True)
    weights = scores.sub_(top).mul_(step).exp2_().mul_(_MAX_WEIGHT).round_()
    weights[-1, :, (keys - 1) % TILE + 1 :] = 0
    peaks = top * step
    shares = (peaks - peaks.amax(0)).exp2()
    sums = (weights @ head.values).mul_(shares * head.value_scales).sum(0)
    return sums / (weights.sum(2, keepdim=True) * shares).sum(0) * head.value_spread + head.value_mean
