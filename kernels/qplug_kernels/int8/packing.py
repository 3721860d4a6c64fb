"""Converts between plain INT8 matrices and the layout that `Int8Weights` describes."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.int8.rotation import unrotate
from qplug_kernels.int8.weights import K_ALIGNMENT, Int8Weights, aligned

# Eight groups that each keep their first two features.
PADDING_POSITIONS = 0x44444444
# A CPU is quickest on temporaries that stay in its cache, and a GPU on few launches.
_CPU_BLOCK_ELEMENTS = 2**20
_GPU_BLOCK_ELEMENTS = 2**23


def row_blocks(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Cuts a matrix into runs of rows, so that a float copy of one run is small."""
    elements = _CPU_BLOCK_ELEMENTS if device.type == "cpu" else _GPU_BLOCK_ELEMENTS
    step = max(elements // columns, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def empty_weights(
    outputs: int, taps: int, channels: int, sparse: bool, device: torch.device | str
) -> Int8Weights:
    """Room for a layer's values, positions and scales, for `store_rows` to fill."""
    features = taps * aligned(channels)
    values = torch.empty(outputs, features // 2 if sparse else features, dtype=torch.int8, device=device)
    positions = None
    if sparse:
        shape = (features // K_ALIGNMENT, outputs + outputs % 2, 2)
        positions = torch.full(shape, PADDING_POSITIONS, dtype=torch.int32, device=device)
    scale = torch.empty(outputs, dtype=torch.float32, device=device)
    return Int8Weights(values, positions, scale, None, None, channels)


def store_rows(weights: Int8Weights, rows: slice, codes: Tensor, scale: Tensor, kept: Tensor | None) -> None:
    """Write some outputs' `codes`, int8 [n, taps, C], and their `scale`, [n].

    For 2:4 weights `kept` is a mask like `codes` that holds two of each four channels, and C is rounded up to
    a multiple of four. The positions come from the mask, because a kept weight may round to zero.
    """
    weights.scale[rows] = scale
    padding = aligned(weights.in_features) - codes.shape[2]
    if weights.positions is None or kept is None:
        weights.values[rows] = functional.pad(codes, (0, padding)).flatten(1)
        return
    dropped = (~kept).to(torch.uint8).unflatten(2, (-1, 4)).unbind(3)
    first = dropped[0] * (1 + dropped[1])
    second = 3 - dropped[3] * (1 + dropped[2])
    pairs = codes.unflatten(2, (-1, 4)).gather(3, torch.stack([first, second], 3).long())
    weights.values[rows] = functional.pad(pairs.flatten(2), (0, padding // 2)).flatten(1)

    nibbles = functional.pad(first | second << 2, (0, padding // 4), value=PADDING_POSITIONS & 15).flatten(1)
    words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)
    weights.positions[:, rows] = words.unflatten(1, (-1, 2)).transpose(0, 1)


def load_rows(weights: Int8Weights, rows: slice) -> Tensor:
    """Some outputs' weights as int8 [n, taps * code_features], with zeros where they were pruned."""
    codes = weights.values[rows]
    if weights.positions is not None:
        codes = _expand(codes, weights.positions[:, : weights.out_features][:, rows])
    return codes.reshape(len(codes), weights.taps, -1)[:, :, : weights.code_features].flatten(1)


def stored_values(codes: Tensor, weights: Int8Weights) -> Tensor:
    """The inverse of `load_rows` for all outputs. It needs only the shape of `weights.values`."""
    padding = aligned(weights.in_features) - weights.code_features
    values = functional.pad(codes.unflatten(1, (weights.taps, -1)), (0, padding)).flatten(1)
    if weights.positions is not None:
        nibbles = _nibbles(weights.positions[:, : weights.out_features])
        kept = torch.stack([nibbles & 3, nibbles >> 2 & 3], 2)
        values = values.unflatten(1, (-1, 4)).gather(2, kept.long()).flatten(1)
    return values.contiguous()


def _nibbles(positions: Tensor) -> Tensor:
    """int32 [n, groups], with each group's positions in the lowest four bits."""
    words = positions.transpose(0, 1).flatten(1)[:, :, None]
    return (words >> torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)).flatten(1)


def _expand(values: Tensor, positions: Tensor) -> Tensor:
    # Shifting both bytes into one 32-bit word for each group is several times quicker than a scatter.
    nibbles = _nibbles(positions)
    pairs = values.view(torch.int16).int()
    groups = (pairs & 255).bitwise_left_shift_((nibbles & 3).bitwise_left_shift_(3))
    groups |= (pairs >> 8 & 255).bitwise_left_shift_((nibbles & 12).bitwise_left_shift_(1))
    return groups.contiguous().view(torch.int8)


def dequantize(weights: Int8Weights) -> Tensor:
    """The float32 [N, taps, C] that the weights stand for."""
    codes = load_rows(weights, slice(None)).reshape(-1, weights.taps, weights.code_features)
    return for_plain_inputs(codes * weights.scale[:, None, None], weights)


def for_plain_inputs(stored: Tensor, weights: Int8Weights) -> Tensor:
    """Undoes the layer's rotation and smoothing, from float32 [N, taps, code_features] to [N, taps, C]."""
    if weights.rotated:
        stored = unrotate(stored, weights.in_features)
    return stored if weights.input_scale is None else stored * weights.input_scale


def check_contents(weights: Int8Weights) -> None:
    """Raise `ValueError` for contents that no quantizer writes, and on which the kernels are undefined."""
    for name, scale in (("scale", weights.scale), ("input_scale", weights.input_scale)):
        if scale is not None and not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f'"{name}" must be finite and not negative')
    if weights.positions is not None:
        nibble_pairs = weights.positions.view(torch.uint8)
        for nibbles in (nibble_pairs & 15, nibble_pairs >> 4):
            if (nibbles & 3 >= nibbles >> 2).any():
                raise ValueError('"positions" must name two features of each four, in rising order')
