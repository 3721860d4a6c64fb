"""What the files of 4-bit floats have in common: the bits of a code, and NVFP4's scale for a whole layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

import qplug

_SIGN, _ZERO = 8, qplug.E2M1.index(0)


def bits_of(places: Tensor) -> Tensor:
    """Turn uint8 places among the rising levels into E2M1's sign and magnitude."""
    return torch.where(places < _ZERO, _SIGN + _ZERO - places, places - _ZERO)


def places_of(bits: Tensor) -> Tensor:
    """Undo `bits_of`. Both zeros have one place."""
    return torch.where(bits < _SIGN, bits + _ZERO, _SIGN + _ZERO - bits)


def global_scale(codes: qplug.Codes, divides: bool) -> Tensor:
    """The FP32 divisor or multiplier of NVFP4 codes, as [1] for a layer and as [E] for stacked experts.

    Turning one into the other is exact for qplug's own, which are powers of two, and else rounds to FP32.
    """
    assert codes.outer_scales is not None
    rows = codes.outer_scales.reshape(-1, codes.values.shape[-2])
    if not (rows == rows[:, :1]).all():
        raise qplug.FormatError("the rows of one NVFP4 layer have different global scales")
    return rows[:, 0].clone() if divides == (codes.format.scales == "e4m3_divided") else 1 / rows[:, 0]


def share_global_scale(layers: Sequence[qplug.Codes]) -> list[qplug.Codes]:
    """Give the same weights under one global scale, as layers need that a server runs as one.

    Codes of other formats come back as they are. Raises `FormatError` if a weight would change.
    """
    outers = [each.outer_scales for each in layers if each.format.scales.startswith("e4m3")]
    found = sorted({unit for outer in outers if outer is not None for unit in outer.unique().tolist()})
    if len(found) < 2 or len(outers) < len(layers):
        return list(layers)
    for unit in found:
        shared = [replace(each, outer_scales=torch.full_like(each.scales[..., :1], unit)) for each in layers]
        if all(map(_is_exact, shared)):
            return shared
    raise qplug.FormatError("their weights differ too much in size to share NVFP4's global scale")


def _is_exact(codes: qplug.Codes) -> bool:
    format, outer = codes.format, codes.outer_scales
    return torch.equal(format.load_scales(format.store_scales(codes.scales, outer), outer), codes.scales)
