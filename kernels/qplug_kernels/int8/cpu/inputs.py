"""Rounds a layer's input to the reference's codes in few passes, and once for layers that read the same."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qplug_kernels.int8.rotation import rotate, rotate_channels, rotate_rows
from qplug_kernels.int8.weights import MAX_CODE, MIN_PEAK

# int8 codes, and the codes to one unit of input: a number for a single group, or else float32 [groups, 1].
Quantized = tuple[Tensor, Tensor | float]

_MIN_PEAK = float(np.float32(MIN_PEAK))
# Beside a Python number torch multiplies by a reciprocal, which rounds differently from a division.
_MAX_CODE = torch.tensor(MAX_CODE, dtype=torch.float32, device="cpu")
# Beyond this many values a second reduction costs less than a temporary.
_CACHED_VALUES = 2**16


class _Rounded(NamedTuple):
    input: weakref.ref[Tensor]
    smoothed: Tensor
    rotated: bool
    result: Quantized


# The last linear layer's, for as long as its input lives.
_last: _Rounded | None = None


def quantize_rows(input: Tensor, input_scale: Tensor | None, rotated: bool) -> Quantized:
    """From [..., K] to codes [M, code features], which other layers may share and none may change.

    Codes are reused only if the values still are the same. A tensor's version would not show that, as it
    misses writes through `.data` and numpy, and all under inference mode.
    """
    global _last
    smoothed, last = _smooth(input, input_scale), _last
    if last and last.input() is input and last.rotated == rotated and _equal(last.smoothed, smoothed):
        return last.result
    rows = rotate_rows(smoothed) if rotated else smoothed.view(-1, input.shape[-1])
    result = _round(rows, in_place=rotated)
    _last = _Rounded(weakref.ref(input, _forget), smoothed, rotated, result)
    return result


def _equal(first: Tensor, second: Tensor) -> bool:
    # Several times as fast as `torch.equal`.
    return np.array_equal(first.numpy(), second.numpy())


def _forget(_: object) -> None:
    global _last
    _last = None


def quantize_images(images: Tensor, input_scale: Tensor | None, rotated: bool, last: bool) -> Quantized:
    """From contiguous [B, H, W, C] if `last`, or else [B, C, H, W], to codes in the same order."""
    if input_scale is not None or rotated:
        images = _smooth(images, input_scale if last or input_scale is None else input_scale[:, None, None])
    if rotated:
        images = rotate(images) if last else rotate_channels(images)
    codes, factor = _round(images.flatten(1).float(), in_place=input_scale is not None or rotated)
    return codes.view(images.shape), factor


def _smooth(values: Tensor, input_scale: Tensor | None) -> Tensor:
    """Always a new float32 tensor."""
    return values.to(torch.float32, copy=True) if input_scale is None else values * input_scale


def _round(groups: Tensor, in_place: bool) -> Quantized:
    """For float32 [G, n]. A group with inf gets a factor of 0 and codes of 0, whose quotient is NaN."""
    factor: Tensor | float
    count, size = groups.shape
    if count == 1:
        least, most = groups.aminmax()
        # Both ends are NaN if any value is, and `max` keeps a NaN that comes first.
        factor = MAX_CODE / max(most.item(), -least.item(), _MIN_PEAK)
    else:
        if count * size <= _CACHED_VALUES:
            peaks = groups.abs().amax(1, True)
        else:
            peaks = torch.maximum(groups.amax(1, True), groups.amin(1, True).neg_())
        factor = torch.div(_MAX_CODE, peaks.clamp_min_(MIN_PEAK))
    scaled = groups.mul_(factor) if in_place else groups * factor
    return scaled.round_().char(), factor
