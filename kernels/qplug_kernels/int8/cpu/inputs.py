"""Rounds a layer's input to the reference's codes in few passes, and once for layers that read the same."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qplug_kernels.int8.rotation import rotate, rotate_channels
from qplug_kernels.int8.weights import LARGEST_CODE, SMALLEST_PEAK

# int8 codes, and the value of one code: a number for a single group, or else float32 [groups, 1].
Quantized = tuple[Tensor, Tensor | float]
_SMALLEST_PEAK = float(np.float32(SMALLEST_PEAK))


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
    smoothed = _smooth(input.view(-1, input.shape[-1]), input_scale)
    last = _last
    # numpy compares several times as fast as torch.
    if last and last.input() is input and last.rotated == rotated and np.array_equal(last.smoothed, smoothed):
        return last.result
    result = _round(rotate(smoothed) if rotated else smoothed, in_place=rotated)
    _last = _Rounded(weakref.ref(input, _forget), smoothed, rotated, result)
    return result


def _forget(_: object) -> None:
    global _last
    _last = None


def quantize_images(images: Tensor, input_scale: Tensor | None, rotated: bool, last: bool) -> Quantized:
    """From contiguous [B, H, W, C] if the channels are `last`, or else [B, C, H, W], to codes in that order."""
    if input_scale is not None or rotated:
        images = _smooth(images, input_scale if last or input_scale is None else input_scale[:, None, None])
    if rotated:
        images = rotate(images) if last else rotate_channels(images)
    codes, step = _round(images.flatten(1).float(), in_place=input_scale is not None or rotated)
    return codes.view(images.shape), step


def _smooth(values: Tensor, input_scale: Tensor | None) -> Tensor:
    """Always a new float32 tensor."""
    return values.to(torch.float32, copy=True) if input_scale is None else values * input_scale


def _round(groups: Tensor, in_place: bool) -> Quantized:
    """For float32 [G, n]. A NaN becomes the code 0, so that a step of inf gives NaN too."""
    factor: Tensor | float
    step: Tensor | float
    if groups.shape[0] == 1:
        least, most = groups.aminmax()
        # Both ends are NaN if any value is, and `max` keeps a NaN that comes first.
        peak = max(most.item(), -least.item(), _SMALLEST_PEAK)
        factor, step = LARGEST_CODE / peak, peak / LARGEST_CODE
    else:
        peaks = torch.maximum(groups.amax(1, True), groups.amin(1, True).neg_()).clamp_(min=SMALLEST_PEAK)
        largest = torch.full_like(peaks, LARGEST_CODE)
        factor, step = largest / peaks, peaks / largest
    scaled = groups.mul_(factor) if in_place else groups * factor
    return scaled.round_().to(torch.int8), step
