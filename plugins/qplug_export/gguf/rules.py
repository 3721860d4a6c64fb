"""Which variants a GGUF file can hold, and at how many bytes."""

from __future__ import annotations

import functools
import math
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor, nn

import qplug
from qplug_export.advice import Rules
from qplug_export.gguf.blocks import FORMATS, type_of
from qplug_export.gguf.contents import descriptions_of, layouts_of
from qplug_export.gguf.description import Projector, expert_of
from qplug_export.gguf.header import MAX_PROVENANCE_BYTES, header_of, padded, write_header
from qplug_export.gguf.layout import Layout, bytes_of, float_kind, lay_out, narrow_kind
from qplug_export.gguf.sources import Source
from qplug_export.skeleton import linear_layers

_GROUP = 32
_INTEGERS = ("int2", "int3", "int4", "int5", "int6", "int8-weights")
# For the layers that cannot take a type, the smallest one with blocks of 32 that has as many bits.
_FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "iq4_xs", "q4_k", "nvfp4"), "iq4_nl"),
    "q5_k": "int5:group=32",
    "q6_k": "int8-weights:group=32",
}
_BACKENDS = (*_INTEGERS, *_FALLBACKS, "iq4_nl", "mxfp4")
# The head is the layer that rounding costs most, so it gets this where the others have fewer bits.
_HEAD = "q6_k"
_SEARCHED = (
    *("q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "int4:group=32", "int4:group=32:minimums=true"),
    *("int5:group=32", "q5_k", "int5:group=32:minimums=true", "q6_k", "int8-weights:group=32"),
)
# NVFP4's outer scale is a further tensor, with an entry in the header.
_MAX_SCALE_BYTES = 128


def describe(model: Any, companions: Mapping[str, Any]) -> qplug.ExportFormat:
    """Raises `UsageError` for what no variant would mend."""
    architecture, descriptions = descriptions_of(model, companions)
    skeleton = qplug.skeleton_of(model)
    language = layouts_of(skeleton, {}, {}, companions, Kind.F32)[0][0]
    header_of(model, language, companions)
    layers = _typical_layers(skeleton, language)
    floats = _changed(language, layers, Kind.Q4_0, misfits=False)
    exceptions: dict[str, dict[str, str]] = {backend: {} for backend in _BACKENDS}
    for backend, fallback in _FALLBACKS.items():
        # A backend with blocks of 256 has its own fallback for the widths that they do not divide.
        changed = _changed(language, layers, Kind[backend.upper()], misfits=backend == "nvfp4")
        exceptions[backend] |= {glob: fallback for glob in changed if glob not in floats}
    for backend in exceptions.keys() - {_HEAD, "int6", "int8-weights"}:
        exceptions[backend]["lm_head"] = _HEAD
    towers = [each for each in descriptions if isinstance(each, Projector)]
    modules = [*architecture.unused_modules, *(name for each in towers for name in each.modules)]
    present = dict(model.named_modules())
    narrow = functools.cache(lambda: narrow_kind(model.state_dict().values(), may_round=False))
    return qplug.ExportFormat(
        variants=_SEARCHED,
        layer_bytes=lambda part: _layer_bytes(part, narrow()),
        float_bytes=lambda: _float_bytes(model, companions, narrow()),
        defaults={
            **{name: {"embeddings": "same"} for name in _BACKENDS},
            **{name: {"group": str(_GROUP), "embeddings": "same"} for name in _INTEGERS},
            "dense": {"embeddings": "unrotated"},
        },
        exceptions=exceptions,
        float_layers=[*floats, *(f"{name}.*" for name in modules if name in present)],
        serving="```sh\nllama-server --model MODEL.gguf"
        + " --mmproj mmproj-MODEL.gguf" * len(towers)
        + "\n```",
    )


def misfits(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, str]:
    """Give the reason for each layer that would not stay as it is. Raises `FormatError` for a format."""
    layouts, _ = layouts_of(model, layers, layers, {}, Kind.F32)
    return {name: reason for each in layouts for name, reason in (each.misfits | each.decoded).items()}


def _typical_layers(skeleton: Any, layout: Layout) -> dict[str, str]:
    """Give a glob for each kind of layer that a variant may compress, with the key of one such weight."""
    layers = {name for name, each in skeleton.named_modules() if isinstance(each, nn.Linear | nn.Embedding)}
    weights = {key.removesuffix(".weight"): key for key in layout.sources if key.endswith(".weight")}
    return {
        re.sub(r"(?<=\.)\d+(?=\.)", "*", name): key
        for name, key in weights.items()
        if name in layers or expert_of(key) == 0
    }


def _changed(layout: Layout, layers: Mapping[str, str], kind: Kind, *, misfits: bool) -> list[str]:
    """List the globs of the layers that the file would have as floats, if they were of this type."""
    format, sources = FORMATS[kind], {}
    for glob, key in layers.items():
        weight = layout.sources[key].outline
        assert isinstance(weight, Tensor) and format.group
        rows, features = weight.shape
        values, scales, outer = (
            torch.ones(1).expand(rows, math.ceil(features / span))
            for span in (1, format.group, format.block or features)
        )
        codes = qplug.Codes(values, scales, format=format, outer_scales=outer)
        sources[key] = Source(codes, functools.partial(replace, codes), glob)
    trial = lay_out(layout.description, sources, Kind.F32)
    return [*trial.decoded, *(trial.misfits if misfits else ())]


def _layer_bytes(part: qplug.Codes | Tensor, narrow: Kind) -> int:
    if isinstance(part, Tensor):
        return bytes_of(float_kind(part.dtype, narrow), part.numel())
    if (kind := type_of(part.format)) is None:
        raise qplug.FormatError(f"gguf has no type for {part.format}")
    return padded(bytes_of(kind, part.values.numel())) + (_MAX_SCALE_BYTES if kind == Kind.NVFP4 else 0)


def _float_bytes(model: Any, companions: Mapping[str, Any], narrow: Kind) -> int:
    total = 0
    with tempfile.TemporaryDirectory() as folder:
        for layout in layouts_of(model, {}, {}, companions, narrow)[0]:
            total += write_header(header_of(model, layout, companions), Path(folder, "header"))
            total += MAX_PROVENANCE_BYTES + sum(padded(slot.bytes) for slot in layout.slots.values())
    return total


def _options(model: Any, backend: str, options: Any, core: Mapping[str, str]) -> dict[str, str]:
    needed = {"embeddings": "unrotated"} if core.get("embeddings") == "true" else {}
    # llama.cpp gives each 32 inputs a scale of their own, so smoothing would only widen the weights' range.
    if backend == "dense":
        return {"rotate": "false", "smooth": "false"}
    if backend in _INTEGERS and options is not None:
        needed |= {"scales": "fp16"} | ({"group": str(_GROUP)} if options.group == 16 else {})
        # No type has room for the ninth bit that a zero point would take, or a minimum beside six.
        needed |= {"zero_point": "false"} if backend == "int8-weights" else {}
        needed |= {"minimums": "false"} if backend in ("int6", "int8-weights") else {}
    return needed


def _unfit(skeleton: Any, backend: str) -> list[str]:
    return [name for name, layer in linear_layers(skeleton).items() if layer.in_features % _GROUP]


RULES = Rules("gguf", ("int4", "dense"), _options, _unfit, also=_BACKENDS)
