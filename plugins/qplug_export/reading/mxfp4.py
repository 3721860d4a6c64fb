"""The MXFP4 experts of gpt-oss."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import qplug
from qplug_export.compressed_tensors.schemes import from_tensors
from qplug_export.reading.folder import Readers, TensorFolder

_SCHEME = {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}
_ROLES = ("_blocks", "_scales")


def tensors(folder: TensorFolder, settings: Mapping[str, Any]) -> Readers:
    stacks = {name.removesuffix(role) for name in folder.files for role in _ROLES if name.endswith(role)}
    readers: Readers = {
        name: functools.partial(folder.read, name) for name in folder.files if not name.endswith(_ROLES)
    }
    for stack in sorted(stacks):
        readers |= folder.by_expert(stack, _codes, *(stack + role for role in _ROLES))
    return readers


def _codes(blocks: Tensor, scales: Tensor) -> qplug.Codes:
    """Takes uint8 [N, groups, 16] and [N, groups], whose bytes are those of compressed-tensors."""
    if blocks.shape != (*scales.shape, 16) or scales.ndim != 2:
        raise ValueError(f"its blocks {list(blocks.shape)} do not fit its scales {list(scales.shape)}")
    return from_tensors(_SCHEME, {"weight_packed": blocks.flatten(1), "weight_scale": scales})
