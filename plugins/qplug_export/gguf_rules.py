"""Which variants a GGUF file can hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gguf import GGMLQuantizationType as Kind

import qplug
from qplug_export.advice import Rules
from qplug_export.gguf_codec import BLOCK
from qplug_export.gguf_contents import layouts_of
from qplug_export.skeleton import linear_layers


def misfits(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, str]:
    """Give the reason for each layer that would not stay as it is. Raises `FormatError` for a format."""
    layouts, _ = layouts_of(model, layers, layers, {}, Kind.F32)
    return {name: reason for each in layouts for name, reason in (each.misfits | each.decoded).items()}


def _options(model: Any, backend: str, options: Any, core: Mapping[str, str]) -> dict[str, str]:
    # llama.cpp gives each 32 inputs a scale of their own, so smoothing would only widen the weights' range.
    if backend == "dense":
        return {"rotate": "false", "smooth": "false"}
    return {"embeddings": "unrotated"} if core.get("embeddings") == "true" else {}


def _unfit(skeleton: Any, backend: str) -> list[str]:
    return [name for name, layer in linear_layers(skeleton).items() if layer.in_features % BLOCK]


RULES = Rules("gguf", ("int4", "dense"), _options, _unfit)
