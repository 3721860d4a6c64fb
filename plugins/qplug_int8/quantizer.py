"""Turns a float weight into `Int8Weights`: smoothing, then pruning, then rounding."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

import qplug
from qplug_int8.options import DenseOptions, SparseOptions
from qplug_int8.pruning import largest_pairs, pad_to_groups
from qplug_int8.sparsegpt import sparsegpt
from qplug_kernels.int8.packing import empty_weights, row_blocks, store_rows
from qplug_kernels.int8.reference import quantize_groups
from qplug_kernels.int8.weights import Int8Weights

# No channel counts as quieter than this share of the median one. Calibration may simply have missed its
# activity, and once boosted it would take the whole INT8 range from the others.
_QUIETEST_CHANNEL = 0.25


def smoothing_scale(amax: Tensor, weight_amax: Tensor) -> Tensor:
    """The factor [C] for the inputs that gives them and the weights equal ranges in each channel.

    This is SmoothQuant (arXiv 2211.10438) with alpha 0.5. The largest factor is 1, so no input overflows.
    """
    scale = _floored(weight_amax).sqrt() / _floored(amax).sqrt()
    return scale / scale.max()


def _floored(ranges: Tensor) -> Tensor:
    median = ranges.where(ranges > 0, torch.nan).nanmedian().nan_to_num(1)
    return ranges.clamp(min=median * _QUIETEST_CHANNEL)


def quantize_weight(weight: Tensor, options: DenseOptions, statistics: qplug.Statistics) -> Int8Weights:
    """Quantize a weight of [N, C] or [N, C, R, S]. The result has no bias."""
    outputs, channels = weight.shape[:2]
    by_tap = weight.detach().reshape(outputs, channels, -1).transpose(1, 2)
    prune = options.prune if isinstance(options, SparseOptions) else None
    input_scale = None
    if options.smooth and statistics.amax is not None and statistics.weight_amax is not None:
        input_scale = smoothing_scale(statistics.amax, statistics.weight_amax)

    weights = empty_weights(outputs, by_tap.shape[1], channels, prune is not None, weight.device)
    if prune in ("auto", "sparsegpt") and statistics.hessian is not None:
        store_rows(weights, slice(outputs), *sparsegpt(by_tap.float(), statistics.hessian, input_scale))
    else:
        for rows in row_blocks(outputs, by_tap[0].numel(), weight.device):
            store_rows(weights, rows, *_round(by_tap[rows].float(), input_scale, prune is not None))
    return replace(weights, input_scale=input_scale)


def _round(weight: Tensor, input_scale: Tensor | None, sparse: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and mask that `store_rows` takes, for float32 [n, taps, C]."""
    smoothed = weight if input_scale is None else weight / input_scale
    kept = None
    if sparse:
        kept = largest_pairs(pad_to_groups(weight))
        smoothed = pad_to_groups(smoothed) * kept
    codes, scale = quantize_groups(smoothed)
    return codes, scale.flatten(), kept
