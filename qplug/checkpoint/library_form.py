"""How compressed layers stand in the files of transformers and diffusers: their tensors and their config.

Beside its own tensors each layer has a guard, a `weight` of one element. A library that does not know qplug
refuses its shape, where it would fill a missing weight with random numbers. A table or a stack of experts has
one in the place of each parameter that it had.
"""

from __future__ import annotations

import json
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint.fused_projections import find_fused
from qplug.checkpoint.layers import check_rebuilds, describe_layer, find_loaders
from qplug.checkpoint.manifest import FORMAT_VERSION, FileEntry, LayerEntry, check_version
from qplug.checkpoint.state import owner_of
from qplug.compress.holders import holders
from qplug.compress.walk import find_layers
from qplug.errors import CheckpointError
from qplug.json_format import Count, decode_record
from qplug.layers.label import compressed_layers, label_of
from qplug.layers.loader import Loader
from qplug.layers.table import ROWS

METHOD = "qplug"
GUARD = "weight"
# Where a backend's own tensor of the guard's name goes.
_OWN_WEIGHT = "qplug_weight"


@dataclass(frozen=True)
class TensorEntry:
    dtype: str
    shape: list[Count]

    @staticmethod
    def of(tensor: Tensor) -> TensorEntry:
        return TensorEntry(str(tensor.dtype).removeprefix("torch."), list(tensor.shape))


@dataclass(frozen=True)
class LayerGroup:
    """Layers that are described alike. `tensors` go by their stored names, without the guard."""

    layer: LayerEntry
    tensors: Mapping[str, TensorEntry]
    names: list[str]


@dataclass(frozen=True)
class SavedConfig:
    """Holds the `quantization_config` of `config.json`, whose `quant_method` is "qplug".

    `files` are the tensor files beside it. Each of `groups` is layers that are alike: their `names`, one
    `layer` as in the manifest, and the `dtype` and `shape` of their `tensors`. The rest are the manifest's.
    """

    backends: Mapping[str, str]
    groups: list[LayerGroup]
    aliases: Mapping[str, str] = field(default_factory=dict)
    fused_projections: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, FileEntry] = field(default_factory=dict)

    @property
    def layers(self) -> dict[str, LayerEntry]:
        return {name: group.layer for group in self.groups for name in group.names}

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD, "format_version": FORMAT_VERSION, **asdict(self)}

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> SavedConfig:
        source = "the quantization_config in config.json"
        check_version(source, fields.get("format_version"))
        try:
            return decode_record(SavedConfig, fields)
        except ValueError as error:
            raise CheckpointError(f"{source} is damaged ({error}); save the model again") from error


def describe_model(model: nn.Module) -> SavedConfig:
    """Raises `CheckpointError` for a layer that could not be loaded again."""
    layers = {name: describe_layer(module, label) for name, module, label in compressed_layers(model)}
    loaders: Mapping[str, Loader] = find_loaders(layers, {})
    groups: dict[str, LayerGroup] = {}
    for name, module, label in compressed_layers(model):
        check_rebuilds(module, name, label, loaders[name])
        tensors = {_stored_name(key): TensorEntry.of(each) for key, each in module.state_dict().items()}
        group = LayerGroup(layers[name], tensors, [])
        groups.setdefault(json.dumps(asdict(group)), group).names.append(name)
    plugins = [loader.plugin for loader in loaders.values()]
    backends = {plugin.name: f"{plugin.package}>={plugin.version}" for plugin in plugins}
    return SavedConfig(backends, list(groups.values()), _aliases(model), find_fused(model))


def _aliases(model: nn.Module) -> dict[str, str]:
    sites = [site for site in find_layers(model).values() if label_of(site.module)]
    return {alias: site.name for site in sites for alias in site.names[1:]}


def is_holder_guard(key: str, stored: Container[str]) -> bool:
    """Whether a key names a parameter that a table's layer, or the layers of experts, now stand for."""
    owner, dot, role = key.rpartition(".")
    layer = ROWS if role == "weight" else f"0.{role.removesuffix('_bias')}"
    return f"{owner}{dot}{layer}.{GUARD}" in stored


def with_guards(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's `state` as it is stored. Under a layer's further names there is only its guard."""
    aliases = _aliases(model)
    stored = {key: tensor for key, tensor in state.items() if owner_of(key, aliases) is None}
    for site in find_layers(model).values():
        if (label := label_of(site.module)) is not None:
            dtype = getattr(torch, describe_layer(site.module, label).dtype)
            for name in site.names:
                if f"{name}.{GUARD}" in stored:
                    stored[f"{name}.{_OWN_WEIGHT}"] = stored[f"{name}.{GUARD}"]
                stored[f"{name}.{GUARD}"] = torch.zeros(1, dtype=dtype, device="cpu")
    for name, holder in holders(model):
        for key in holder.former_parameters:
            stored[f"{name}.{key}".lstrip(".")] = torch.zeros(1, device="cpu")
    return stored


def without_guard(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One layer's `state_dict()`, from the tensors that are stored under its name."""
    return {GUARD if key == _OWN_WEIGHT else key: tensor for key, tensor in stored.items() if key != GUARD}


def _stored_name(key: str) -> str:
    return _OWN_WEIGHT if key == GUARD else key
