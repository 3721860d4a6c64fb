"""Turns a float weight into `Int8Weights`: smoothing, then rotation, then pruning, then rounding."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

import qplug
from qplug_int8.options import DenseOptions, SparseOptions
from qplug_int8.pruning import largest_pairs, pad_to_groups
from qplug_int8.sparsegpt import sparsegpt
from qplug_kernels.int8.packing import dequantize, empty_weights, row_blocks, store_rows
from qplug_kernels.int8.reference import quantize_groups
from qplug_kernels.int8.rotation import rotate
from qplug_kernels.int8.weights import K_ALIGNMENT, Int8Weights

# No channel counts as quieter than this share of the median one. Calibration may simply have missed its
# activity, and once boosted it would take the whole INT8 range from the others.
_QUIETEST_CHANNEL = 0.25
# A convolution's input has one scale for a whole image, so it needs more relief than a linear layer's rows.
_LINEAR_ALPHA, _CONV_ALPHA = 0.5, 0.75


def smoothing_scale(amax: Tensor, weight_amax: Tensor, alpha: float) -> Tensor:
    """The factor [C] for the inputs, after SmoothQuant (arXiv 2211.10438). At most 1, so none overflows.

    With `alpha` 0.5 inputs and weights get equal ranges in each channel, and with 1 the inputs' are flat.
    """
    scale = _floored(weight_amax).pow(1 - alpha) / _floored(amax).pow(alpha)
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
        alpha = _LINEAR_ALPHA if weight.ndim == 2 else _CONV_ALPHA
        input_scale = smoothing_scale(statistics.amax, statistics.weight_amax, alpha)

    rotated = _rotates(by_tap, weight.ndim == 4, input_scale is not None, options)
    empty = empty_weights(outputs, by_tap.shape[1], channels, prune is not None, weight.device)
    weights = replace(empty, input_scale=input_scale, rotated=rotated)
    if prune in ("auto", "sparsegpt") and statistics.hessian is not None:
        problem = (by_tap.float(), statistics.hessian, input_scale)
        store_rows(weights, slice(outputs), *sparsegpt(*(_rotated(*problem) if rotated else problem)))
    else:
        for rows in row_blocks(outputs, by_tap[0].numel(), weight.device):
            store_rows(weights, rows, *_round(by_tap[rows].float(), weights))
    return weights


def _rotates(weight: Tensor, is_convolution: bool, is_smoothed: bool, options: DenseOptions) -> bool:
    """For [N, taps, C]. docs/backends/int8.md has the reasons for "auto"."""
    if isinstance(options, SparseOptions):
        # Rotating would fill in the zeros of a layer that is 2:4 already.
        groups = pad_to_groups(weight).unflatten(2, (-1, 4))
        return options.rotate is True and bool(groups.count_nonzero(3).max() > 2)
    if options.rotate != "auto":
        return options.rotate
    # A smoothed convolution gains too little for the extra pass, and padding would be more work on a CPU.
    return not is_convolution or (not is_smoothed and weight.shape[2] % K_ALIGNMENT == 0)


def _rotated(weight: Tensor, hessian: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor, None]:
    """The arguments of `sparsegpt` as they are for smoothed and rotated inputs."""
    _, taps, channels = weight.shape
    factors = weight.new_ones(channels) if input_scale is None else input_scale
    # Each round turns the columns, and then swaps them with the rows.
    for _ in range(2):
        hessian = rotate(hessian.unflatten(1, (channels, taps)).mT * factors).mT.flatten(1).T
    return rotate(weight / factors), hessian, None


def with_corrected_bias(weights: Int8Weights, weight: Tensor, bias: Tensor, mean: Tensor) -> Int8Weights:
    """Add a bias that cancels a convolution's rounding error for the mean input [C] (arXiv 1906.04721).

    That part of the error is the same at every pixel and on every call, so a diffusion sampler adds it up.
    """
    lost = weight.sum((2, 3), dtype=torch.float32) - dequantize(weights).sum(1)
    return replace(weights, bias=(bias + lost @ mean).to(bias.dtype))


def _round(weight: Tensor, into: Int8Weights) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and mask that `store_rows` takes, for float32 [n, taps, C]."""
    smoothed = weight if into.input_scale is None else weight / into.input_scale
    if into.rotated:
        weight = smoothed = rotate(smoothed)
    kept = None
    if into.sparse:
        kept = largest_pairs(pad_to_groups(weight))
        smoothed = pad_to_groups(smoothed) * kept
    codes, scale = quantize_groups(smoothed)
    return codes, scale.flatten(), kept
