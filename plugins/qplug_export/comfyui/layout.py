"""Finds which of a model's tensors make each of ComfyUI's, and which layers stand in the way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

import qplug
from qplug_export.comfyui.families import FAMILIES, LISTED
from qplug_export.comfyui.family import Family
from qplug_export.comfyui.schemes import Marker, marker_of
from qplug_export.refusal import SAVE_INSTEAD
from qplug_export.skeleton import check_fits_skeleton


@dataclass(frozen=True)
class Denoiser:
    """The model of one file. `prefix` begins its layers' names, if it is one of several components."""

    model: Any
    prefix: str
    family: Family
    class_name: str

    def slots(self) -> dict[str, list[str]]:
        """Give each stored tensor's name with those of its parts, which have the prefix."""
        stored = dict.fromkeys(map(self.family.stored_name, qplug.skeleton_of(self.model).state_dict()))
        return {name: [self.prefix + part for part in self.family.own_names(name)] for name in stored}


def denoisers_of(model: Any) -> list[Denoiser]:
    """Raises `UsageError` for a model of no known family."""
    if any(hasattr(type(module), "adapter_layer_names") for module in model.modules()):
        raise qplug.UsageError(
            "comfyui holds no adapters; fuse them into the float model first, and unload them"
        )
    parts = (
        {f"{name}.": part for name, part in model.items()}
        if isinstance(model, qplug.Components)
        else {"": model}
    )
    return [_denoiser(part, prefix) for prefix, part in parts.items()]


def _denoiser(model: Any, prefix: str) -> Denoiser:
    kind = getattr(model, "own_class", type(model))
    for family in FAMILIES:
        if kind.__name__ in family.classes and kind.__module__.startswith("diffusers."):
            return Denoiser(model, prefix, family, kind.__name__)
    fix = f"leave {prefix[:-1]} out of --components" if prefix else SAVE_INSTEAD
    raise qplug.UsageError(
        f"comfyui holds diffusers' transformers of {LISTED}, and {kind.__name__} is none; {fix}"
    )


def stored_layers(model: Any) -> Iterator[tuple[str, list[str]]]:
    """Yield the name in ComfyUI of each module with a weight, and the modules whose rows it has."""
    for denoiser in denoisers_of(model):
        for name, parts in denoiser.slots().items():
            if name.endswith(".weight"):
                yield name.removesuffix(".weight"), [part.removesuffix(".weight") for part in parts]


def misfits(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, str]:
    """Give the reason for each layer that cannot be written as it is. Joined layers stand or fall together.

    Raises `UsageError` for a model that is not the one that its configuration describes.
    """
    _check_nothing_added(model, layers)
    found: dict[str, str] = {}
    for stored, parts in stored_layers(model):
        if any(part in layers for part in parts):
            try:
                shared_marker(model, stored, parts, layers)
            except qplug.FormatError as reason:
                found |= dict.fromkeys(parts, str(reason))
    if not found:
        check_fits_skeleton(model, layers, qplug.skeleton_of(model))
    return found


def shared_marker(model: Any, stored: str, parts: list[str], layers: Mapping[str, qplug.Codes]) -> Marker:
    """Give the marker of the layer that these parts make. Raises `FormatError` if they share none."""
    markers = {}
    for part in filter(layers.__contains__, parts):
        try:
            markers[part] = marker_of(layers[part], model.get_submodule(part).weight.shape)
        except qplug.FormatError as reason:
            raise qplug.FormatError(f"{part!r} {reason}") from reason
    first, marker = next(iter(markers.items()))
    for part in parts:
        if markers.get(part) != marker:
            difference = "is stored in another way" if part in markers else "is float"
            raise qplug.FormatError(
                f"ComfyUI joins {first!r} and {part!r} into {stored!r}, but the latter {difference}"
            )
    return marker


def _check_nothing_added(model: nn.Module, layers: Mapping[str, qplug.Codes]) -> None:
    floats = [key for key in model.state_dict() if key.rpartition(".")[0] not in layers]
    known = qplug.skeleton_of(model).state_dict().keys()
    for key in (*floats, *(f"{name}.weight" for name in layers)):
        if key not in known:
            raise qplug.UsageError(
                f"comfyui has no place for {key!r}; export the model as from_pretrained gives it, with no "
                "fused projections and nothing added"
            )
