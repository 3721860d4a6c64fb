"""The layers of AutoGPTQ and GPTQModel."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.compressed_tensors.schemes import unpack_words
from qplug_export.reading.folder import Readers, TensorFolder, required, unhonoured
from qplug_export.reading.integers import WORD_BITS, integer_codes, order_of_groups

# What each layout adds to a stored zero.
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


def tensors(folder: TensorFolder, settings: Mapping[str, Any]) -> Readers:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if (layout := "marlin" if settings.get("is_marlin_format") else layout) not in _ZERO_OFFSETS:
        raise unhonoured(f"GPTQ's layout {layout!r}, but only {' and '.join(_ZERO_OFFSETS)}")
    if rotation := settings.get("rotation"):
        raise unhonoured(f"GPTQ's rotation {rotation!r}")

    def unpack(layer: str, stored: Mapping[str, Tensor]) -> qplug.Codes:
        return _codes(stored, _settings_of(layer, settings), _ZERO_OFFSETS[layout])

    return folder.with_layers(unpack, ("qweight", "qzeros"), ("scales", "g_idx"))


def _settings_of(layer: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """GPTQModel's `dynamic` maps patterns to exceptions, and the first that matches holds."""
    for pattern, changes in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), layer):
            return {**settings, **changes}
    return settings


def _codes(stored: Mapping[str, Tensor], settings: Mapping[str, Any], zero_offset: int) -> qplug.Codes:
    bits, size = settings.get("bits"), settings.get("group_size", -1)
    if not (isinstance(bits, int) and 2 <= bits <= 8 and isinstance(size, int) and (size > 0 or size == -1)):
        raise unhonoured(f"GPTQ with bits={bits!r} and group_size={size!r}")
    words = required(stored, "qweight", None, None, dtype=torch.int32)
    outputs, features = words.shape[1], len(words) * WORD_BITS // bits
    group, order = None if size == -1 or size > features else size, None
    groups = math.ceil(features / (group or features))
    scales = required(stored, "scales", groups, outputs)
    zero_words = required(stored, "qzeros", groups, math.ceil(outputs * bits / WORD_BITS), dtype=torch.int32)
    zeros = unpack_words(zero_words, bits, outputs) + zero_offset & 2**bits - 1
    fields = unpack_words(words.T, bits, features)
    if "g_idx" in stored or (settings.get("desc_act") and group and not settings.get("static_groups")):
        kind = stored["g_idx"].dtype if "g_idx" in stored else torch.int32
        order = order_of_groups(required(stored, "g_idx", features, dtype=kind), group, "g_idx")
    is_symmetric = settings.get("sym", True) and bool((zeros == 2 ** (bits - 1)).all())
    codes = integer_codes(
        fields if order is None else fields[:, order],
        None if is_symmetric else zeros.T,
        scales.T,
        bits,
        group,
    )
    return replace(codes, input_order=order)
