"""The layers of AutoAWQ, in its layout GEMM."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.compressed_tensors.schemes import unpack_words
from qplug_export.reading.folder import Readers, TensorFolder, required, unhonoured
from qplug_export.reading.integers import WORD_BITS, integer_codes

_BITS = 4
# The nibble of a word that holds each of its eight outputs.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def tensors(folder: TensorFolder, settings: Mapping[str, Any]) -> Readers:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits", settings.get("w_bit", _BITS))
    size = settings.get("group_size", settings.get("q_group_size", 128))
    if layout != "gemm" or "llm" in str(settings.get("backend")).lower():
        raise unhonoured(
            f"AWQ's layout {layout if layout != 'gemm' else settings['backend']!r}, but only gemm"
        )
    if bits != _BITS or not (isinstance(size, int) and (size > 0 or size == -1)):
        raise unhonoured(f"AWQ with bits={bits!r} and group_size={size!r}")

    def unpack(layer: str, stored: Mapping[str, Tensor]) -> qplug.Codes:
        words = required(stored, "qweight", None, None, dtype=torch.int32)
        group = None if size == -1 else size
        groups = math.ceil(len(words) / (group or len(words)))
        scales = required(stored, "scales", groups, words.shape[1] * WORD_BITS // _BITS)
        has_zeros = "qzeros" in stored or settings.get("zero_point", True)
        zeros = (
            _rows(required(stored, "qzeros", groups, words.shape[1], dtype=torch.int32))
            if has_zeros
            else None
        )
        return integer_codes(_rows(words), zeros, scales.T, _BITS, group)

    return folder.with_layers(unpack, ("qweight", "qzeros"), ("scales",))


def _rows(words: Tensor) -> Tensor:
    """Turn int32 [columns, N / 8] into uint8 [N, columns]."""
    nibbles = unpack_words(words, _BITS, words.shape[1] * len(_NIBBLES)).unflatten(1, (-1, len(_NIBBLES)))
    return torch.flatten(nibbles[..., _NIBBLES], 1).T.contiguous()
