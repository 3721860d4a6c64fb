"""The `spqr` backend, and a reader and a writer of Hugging Face SpQR checkpoints."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qplug_spqr.reading import load_pretrained
    from qplug_spqr.writing import save_pretrained

# Listing backends imports this package, and must not import torch or transformers.
_LAZY = {"load_pretrained": "qplug_spqr.reading", "save_pretrained": "qplug_spqr.writing"}

__all__ = ["load_pretrained", "save_pretrained"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
