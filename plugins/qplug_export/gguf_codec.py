"""Packs 4-bit codes as Q4_0 and 8-bit ones as Q8_0."""

from __future__ import annotations

from typing import Any

import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

import qplug

BLOCK = 32
TYPES: dict[object, Any] = {range(-8, 8): Kind.Q4_0, range(-128, 128): Kind.Q8_0}


def kind_of(name: str, codes: qplug.Codes) -> Any:
    if codes.format.levels not in TYPES or codes.format.zero_point or (codes.group or BLOCK) % BLOCK:
        numbers = "8-bit floats" if codes.format.levels == qplug.E4M3 else "number format"
        raise qplug.FormatError(f"it has no type for the {numbers} of {name!r}")
    return TYPES[codes.format.levels]


def outer_scale(codes: qplug.Codes) -> Tensor:
    assert codes.outer_scales is not None
    return codes.outer_scales[0, 0].float()


def blocks(key: str, codes: qplug.Codes) -> Tensor:
    """Give uint8 [N, bytes of a row]. A block is an FP16 scale and 32 codes, so a group repeats its scale."""
    features = codes.values.shape[1]
    group, kind = codes.group or features, TYPES[codes.format.levels]
    scales = codes.scales.half().repeat_interleave(group // BLOCK, 1)[:, : features // BLOCK]
    if not scales.isfinite().all():
        raise qplug.UsageError(f"gguf cannot hold scales beyond FP16; leave {key!r} out with exclude=")
    values = codes.values.unflatten(1, (-1, BLOCK)).view(torch.uint8)
    if kind == Kind.Q4_0:
        # Byte j holds the codes j and j + 16, each plus 8.
        low, high = (values + 8).chunk(2, dim=2)
        values = low | high << 4
    return torch.cat([scales[..., None].contiguous().view(torch.uint8), values], dim=2).flatten(1)
