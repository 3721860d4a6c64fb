"""What a GGUF file can hold, and in which type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gguf import GGMLQuantizationType as Kind

import qplug
from qplug_export.advice import Rules
from qplug_export.parts import float_state
from qplug_export.skeleton import check_fits_skeleton, linear_layers, skeleton_of
from qplug_export.smoothing import output_gains

BLOCK = 32
# The type for each format's levels. A file is named for the first of them that it has.
TYPES: dict[object, Any] = {range(-8, 8): Kind.Q4_0, range(-128, 128): Kind.Q8_0}


def misfits(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, str]:
    """Give the reason for each layer that is in the way. Raises `FormatError` if float ones would not do."""
    skeleton = skeleton_of(model)
    check_fits_skeleton(model, layers, skeleton)
    state = float_state(model, layers).keys() | {f"{name.removesuffix('.rows')}.weight" for name in layers}
    if extra := state - skeleton.state_dict().keys():
        raise qplug.UsageError(f"llama.cpp has no place for {min(extra)!r}; delete it from the model")
    reasons = {}
    for name, codes in layers.items():
        if codes.format.levels not in TYPES or codes.format.zero_point:
            numbers = "8-bit floats" if codes.format.levels == qplug.E4M3 else "number format"
            raise qplug.FormatError(f"it has no type for the {numbers} of {name!r}")
        if (features := codes.values.shape[1]) % BLOCK or (codes.group or BLOCK) % BLOCK:
            reasons[name] = f"blocks of {BLOCK} do not divide the {features} features of {name!r}"
    output_gains(model, layers)
    return reasons


def _options(model: Any, backend: str, options: Any, core: Mapping[str, str]) -> dict[str, str]:
    # llama.cpp gives each 32 inputs a scale of their own, so smoothing would only widen the weights' range.
    if backend == "dense":
        return {"rotate": "false", "smooth": "false"}
    return {} if core.get("embeddings", "false") == "false" else {"embeddings": "unrotated"}


def _unfit(skeleton: Any, backend: str) -> list[str]:
    return [name for name, layer in linear_layers(skeleton).items() if layer.in_features % BLOCK]


RULES = Rules("gguf", ("int4", "dense"), _options, _unfit)
