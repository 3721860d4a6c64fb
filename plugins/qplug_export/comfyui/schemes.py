"""Turns codes into the tensors of one of ComfyUI's layers, and those tensors into codes.

A layer's marker is the JSON in its `comfy_quant` tensor, which names its scheme.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import qplug
from qplug_export import fp4
from qplug_export.reading.folder import required

Marker = Mapping[str, Any]

INT8, E4M3, E5M2, NVFP4 = SCHEMES = ("int8_tensorwise", "float8_e4m3fn", "float8_e5m2", "nvfp4")
MARKER = "comfy_quant"
# With this in its marker, a layer's inputs are not rounded.
WEIGHT_ONLY = "full_precision_matrix_mult"
_USUAL_ROTATION = 256
_NVFP4 = qplug.KNOWN_FORMATS["NVFP4"]
# NVFP4's rows and features are padded to this, and its scales lie in tiles of so many rows and groups.
FP4_ALIGNMENT, _TILE_ROWS, _TILE_GROUPS = 16, 128, 4


@functools.cache
def convrot(size: int) -> Tensor:
    """ComfyUI's rotation, FP32 [size, size]: a Kronecker power of the regular Hadamard matrix of size 4."""
    four = 0.5 - torch.eye(4, device="cpu").flip(0)
    return four if size == 4 else torch.kron(convrot(size // 4), four)


def rotation_size(marker: Marker) -> int | None:
    """Raises `ValueError` for a size that ComfyUI has no matrix for."""
    if marker["format"] != INT8 or not marker.get("convrot"):
        return None
    size = marker.get("convrot_groupsize", _USUAL_ROTATION)
    if not _is_power_of_four(size):
        raise ValueError(f'its "convrot_groupsize" must be a power of four, and not {size!r}')
    return int(size)


def marker_of(codes: qplug.Codes, shape: Sequence[int]) -> Marker:
    """`shape` is the float weight's. Raises `FormatError` with a reason that follows the layer's name."""
    format, rotation = codes.format, codes.input_rotation
    if codes.input_scale is not None:
        raise qplug.FormatError("is smoothed, and ComfyUI has no place for the factors")
    is_by_row = format.group is None and not format.zero_point and codes.input_order is None
    if is_by_row and format.levels == range(-128, 128):
        marker: dict[str, Any] = {"format": INT8} | ({} if codes.rounds_inputs else {WEIGHT_ONLY: True})
        if rotation is None:
            return marker
        if shape[1] % len(rotation):
            raise qplug.FormatError(
                f"rotates blocks of {len(rotation)}, which do not divide {shape[1]} inputs"
            )
        return marker | {"convrot": True, "convrot_groupsize": len(rotation)}
    # ComfyUI would round the inputs of these with one fixed scale, which qplug does not have.
    if rotation is None and is_by_row and format.levels == qplug.E4M3:
        return {"format": E4M3, WEIGHT_ONLY: True}
    if rotation is None and replace(format, scales="e4m3") == _NVFP4 and not codes.rounds_inputs:
        if any(size % FP4_ALIGNMENT for size in shape):
            raise qplug.FormatError(
                f"has the shape {list(shape)}, and NVFP4 needs multiples of {FP4_ALIGNMENT}"
            )
        return {"format": NVFP4, WEIGHT_ONLY: True}
    groups = f"groups of {format.group}" if format.group else "whole rows"
    raise qplug.FormatError(f"has {format.bits}-bit codes in {groups}, which no scheme of ComfyUI's holds")


def to_tensors(codes: qplug.Codes, marker: Marker) -> dict[str, Tensor]:
    """Give a layer's tensors by role. Raises `FormatError` if the values do not fit the marker's scheme."""
    store = {INT8: _store_int8, E4M3: _store_fp8, NVFP4: _store_nvfp4}[marker["format"]]
    text = bytearray(json.dumps(marker).encode())
    return store(codes) | {MARKER: torch.frombuffer(text, dtype=torch.uint8)}


def is_held(marker: Marker, is_e4m3: bool) -> bool:
    """Whether some layer of qplug's holds such codes. Old files do not say which FP8 they have."""
    if marker["format"] == INT8:
        return not (marker.get("convrot") and marker.get(WEIGHT_ONLY))
    return marker["format"] == NVFP4 or is_e4m3


def from_tensors(tensors: Mapping[str, Tensor], marker: Marker) -> qplug.Codes | Tensor:
    """Give a layer's codes, or its FP32 weight if no layer holds them. Raises `ValueError`."""
    if marker["format"] == NVFP4:
        return _load_nvfp4(tensors)
    if marker["format"] != INT8 and tensors["weight"].dtype == torch.uint8:
        tensors = {**tensors, "weight": tensors["weight"].view(getattr(torch, marker["format"]))}
    values = required(tensors, "weight", None, None, dtype=torch.int8 if marker["format"] == INT8 else None)
    if values.is_floating_point() and values.float().sum().isnan():
        raise ValueError('its "weight" holds NaN')
    scales, size = _row_scales(tensors, len(values)), rotation_size(marker)
    if size and values.shape[1] % size:
        raise ValueError(f"its rotation of size {size} does not divide its {values.shape[1]} inputs")
    rotation = convrot(size) if size else None
    if is_held(marker, values.dtype == torch.float8_e4m3fn):
        return qplug.Codes(
            values, scales, 8, rounds_inputs=not marker.get(WEIGHT_ONLY), input_rotation=rotation
        )
    weight = values.float().mul_(scales)
    return weight if rotation is None else (weight.view(-1, len(rotation)) @ rotation.T).view(weight.shape)


def _is_power_of_four(size: object) -> bool:
    return type(size) is int and size >= 4 and size == 4 ** (size.bit_length() // 2)


def _store_int8(codes: qplug.Codes) -> dict[str, Tensor]:
    if (rotation := codes.input_rotation) is not None:
        turned = codes.rotated_as(convrot(len(rotation))) if _is_power_of_four(len(rotation)) else None
        if turned is None:
            raise qplug.FormatError("the rotation is none that ComfyUI has")
        codes = turned
    scales = codes.scales.float()
    if (scales < 0).any():
        raise qplug.FormatError("some scales are negative")
    # Readers demand a positive scale even of a row of zeros.
    values = codes.values.to(torch.int8).masked_fill(scales == 0, 0)
    return {"weight": values, "weight_scale": scales.masked_fill(scales == 0, 1)}


def _store_fp8(codes: qplug.Codes) -> dict[str, Tensor]:
    if (codes.scales != codes.scales[0]).any():
        raise qplug.FormatError("each row has its own scale, and ComfyUI's FP8 has one for the whole layer")
    return {"weight": codes.values.to(torch.float8_e4m3fn), "weight_scale": codes.scales[0, 0].float()}


def _row_scales(tensors: Mapping[str, Tensor], rows: int) -> Tensor:
    """Give FP32 [N, 1], from one number or one for each row."""
    stored = tensors.get("weight_scale")
    if stored is not None and stored.shape in ((), (1,), (1, 1), (rows,)):
        tensors = {"weight_scale": stored.reshape(-1, 1).expand(rows, 1)}
    scales = required(tensors, "weight_scale", rows, 1).float()
    if not scales.isfinite().all():
        raise ValueError('its "weight_scale" holds NaN or inf')
    return scales


def tiled_shape(rows: int, groups: int) -> tuple[int, int]:
    """Give the shape in which NVFP4's scales [rows, groups] are stored, which has whole tiles."""
    return rows + -rows % _TILE_ROWS, groups + -groups % _TILE_GROUPS


def _store_nvfp4(codes: qplug.Codes) -> dict[str, Tensor]:
    bits, scales = fp4.bits_of(codes.indices()), codes.format.store_scales(codes.scales, codes.outer_scales)
    rows, groups = scales.shape
    padded = functional.pad(scales, (0, -groups % _TILE_GROUPS, 0, -rows % _TILE_ROWS))
    # Within a tile, the rows that are 32 apart lie side by side.
    tiles = padded.view(-1, 4, 32, padded.shape[1] // _TILE_GROUPS, _TILE_GROUPS).transpose(1, 3)
    return {
        "weight": bits[:, ::2] << 4 | bits[:, 1::2],
        "weight_scale": tiles.reshape(padded.shape).view(torch.float8_e4m3fn),
        "weight_scale_2": fp4.global_scale(codes, divides=False)[0],
    }


def _load_nvfp4(tensors: Mapping[str, Tensor]) -> qplug.Codes:
    packed = required(tensors, "weight", None, None, dtype=torch.uint8)
    rows, groups = len(packed), -(-2 * packed.shape[1] // FP4_ALIGNMENT)
    shape = tiled_shape(rows, groups)
    as_bytes = {
        role: each.view(torch.uint8) if each.itemsize == 1 else each for role, each in tensors.items()
    }
    tiles = required(as_bytes, "weight_scale", *shape, dtype=torch.uint8)
    scales = tiles.view(-1, shape[1] // _TILE_GROUPS, 32, 4, _TILE_GROUPS).transpose(1, 3).reshape(shape)
    flat = {role: each.flatten() for role, each in tensors.items()}
    outer = required(flat, "weight_scale_2", 1).float().expand(rows, 1)
    values = _NVFP4.levels_at(fp4.places_of(torch.stack([packed >> 4, packed & 15], 2).flatten(1)))
    return qplug.Codes(
        values, _NVFP4.load_scales(scales[:rows, :groups], outer), format=_NVFP4, outer_scales=outer
    )
