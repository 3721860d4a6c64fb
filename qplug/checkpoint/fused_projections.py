"""diffusers' `fuse_qkv_projections()` adds layers to a model that its configuration does not speak of."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

_JOINED = {"to_qkv", "to_kv", "to_added_qkv"}


def find_fused(model: nn.Module) -> dict[str, str]:
    """Name each attention module that has such layers, with the class of its processor."""
    return {
        name: type(getattr(module, "processor", None)).__name__
        for name, module in model.named_modules()
        if hasattr(module, "fuse_projections") and not _JOINED.isdisjoint(module._modules)
    }


def fuse_as_saved(model: nn.Module, fused: Mapping[str, str]) -> None:
    """Give a skeleton those layers. Their values are still to be loaded."""
    for name, processor in fused.items():
        attention: Any = model.get_submodule(name)
        if _JOINED.isdisjoint(attention._modules):
            attention.fuse_projections()
        present = type(getattr(attention, "processor", None))
        # A fused processor stands beside the plain one in its module. No other class is built.
        if processor.startswith("Fused") and processor != present.__name__:
            attention.set_processor(getattr(sys.modules[present.__module__], processor)())
