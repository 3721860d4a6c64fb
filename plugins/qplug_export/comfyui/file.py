"""Writes a file for each denoiser, with one layer unpacked at a time."""

from __future__ import annotations

import itertools
import json
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export import fp4
from qplug_export.comfyui.container import CARD, CONFIGURATION, save
from qplug_export.comfyui.family import Family
from qplug_export.comfyui.layout import Denoiser, denoisers_of, misfits, shared_marker
from qplug_export.comfyui.schemes import E4M3, INT8, NVFP4, marker_of, to_tensors
from qplug_export.parts import outlines_of

# A weight becomes at most this many tensors.
MAX_ROLES = 4
_TAGS = {INT8: "int8", E4M3: "fp8", NVFP4: "nvfp4"}
# ComfyUI's workflows for Wan 2.2 call its two transformers so.
_STAGES = {"transformer": "high-noise", "transformer_2": "low-noise"}


def write(
    model: Any,
    layers: Mapping[str, qplug.Codes],
    companions: Mapping[str, Any],
    folder: Path,
    card: qplug.ModelCard,
) -> None:
    outlines, denoisers = outlines_of(layers), denoisers_of(model)
    for reason in misfits(model, outlines).values():
        raise qplug.FormatError(reason)
    markers = {name: marker_of(codes, codes.values.shape) for name, codes in outlines.items()}
    tags = sorted({_TAGS[marker["format"]] for marker in markers.values()}) or ["float"]
    stages = _stages(companions.get("pipeline"), denoisers)
    for denoiser, stage in zip(denoisers, stages, strict=True):
        config = _configuration(denoiser)
        metadata = {"format": "pt", CONFIGURATION: json.dumps(config), CARD: card.text}
        name = "-".join(filter(None, [Path(card.source).name, stage, *tags]))
        slots = denoiser.slots()
        flags = [(flag, torch.empty(0)) for flag, key in denoiser.family.flags.items() if config.get(key)]
        tensors = _tensors(model, denoiser, slots, layers, outlines)
        save(
            folder / f"{name}.safetensors", itertools.chain(flags, tensors), MAX_ROLES * len(slots), metadata
        )
        _warn_of_assumptions(denoiser.family, config)
    if any(outlines[name].rounds_inputs and each["format"] == E4M3 for name, each in markers.items()):
        warnings.warn("comfyui has the FP8 layers with 16-bit inputs, for want of fixed scales", stacklevel=1)


def _stages(pipeline: Any, denoisers: Sequence[Denoiser]) -> list[str]:
    """Give the word that tells each file from the others, and warn of a second transformer that has none."""
    second = getattr(pipeline, "transformer_2", None)
    names = [
        each.prefix[:-1] or ("transformer_2" if each.model is second else "transformer") for each in denoisers
    ]
    if second is None and len(names) == 1:
        return [""]
    for absent in (name for name in _STAGES if name not in names and getattr(pipeline, name, None)):
        warnings.warn(
            f"comfyui left out the pipeline's {absent}; give --components {','.join(_STAGES)} for both",
            stacklevel=1,
        )
    return [_STAGES.get(name, name) for name in names]


def _configuration(denoiser: Denoiser) -> dict[str, Any]:
    """Give it as JSON has it, without the private fields, which hold paths."""
    fields = json.loads(denoiser.model.to_json_string()).items()
    return {"_class_name": denoiser.class_name} | {
        key: each for key, each in fields if not key.startswith("_")
    }


def _warn_of_assumptions(family: Family, config: Mapping[str, Any]) -> None:
    if others := [
        f"{key}={value}" for key, value in family.assumed.items() if config.get(key, value) != value
    ]:
        warnings.warn(
            f"ComfyUI reads no configuration, and will run this {family.name} wrongly or not at "
            f"all, since it assumes {', '.join(others)}",
            stacklevel=1,
        )


def _tensors(
    model: Any,
    denoiser: Denoiser,
    slots: Mapping[str, list[str]],
    layers: Mapping[str, qplug.Codes],
    outlines: Mapping[str, qplug.Codes],
) -> Iterator[tuple[str, Tensor]]:
    for name, keys in slots.items():

        def join(parts: Sequence[Tensor], is_swapped: bool = denoiser.family.is_swapped(name)) -> Tensor:
            parts = parts[0].chunk(2)[::-1] if is_swapped else parts
            return torch.cat(list(parts)) if len(parts) > 1 else parts[0]

        stored, parts = name.removesuffix(".weight"), [key.removesuffix(".weight") for key in keys]
        if parts[0] not in layers:
            yield name, join([operator.attrgetter(key)(model).detach().cpu() for key in keys])
            continue
        marker = shared_marker(model, stored, parts, outlines)
        try:
            codes = fp4.share_global_scale([layers[part] for part in parts])
            joined: dict[str, Any] = {
                field: join([getattr(each, field) for each in codes])
                for field in ("values", "scales", "outer_scales")
                if getattr(codes[0], field) is not None
            }
            tensors = to_tensors(replace(codes[0], **joined), marker)
        except qplug.FormatError as reason:
            raise qplug.FormatError(f"{' and '.join(map(repr, parts))}: {reason}") from reason
        yield from ((f"{stored}.{role}", tensor) for role, tensor in tensors.items())
