"""Reads the compressed layers of a saved model, while its library loads everything else.

The `dtype` of `from_pretrained` sets that of the activations, the biases and the float layers. Codes and
scales stay as they were saved.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from qplug.checkpoint.layers import finalize_loaded, find_loaders, rebuild_layer
from qplug.checkpoint.library_form import (
    GUARD,
    LayerGroup,
    SavedConfig,
    TensorEntry,
    is_holder_guard,
    without_guard,
)
from qplug.compress.holders import opened_as_saved
from qplug.compress.memory import release_mapped_files
from qplug.compress.walk import Site, find_layers
from qplug.errors import CheckpointError
from qplug.hf.placeholder import Placeholder, replace_placeholders
from qplug.layers.table import ROWS


class SavedLayers:
    """Raises `CheckpointError` if a backend is missing, or a tensor is missing or misshapen."""

    def __init__(self, fields: Mapping[str, Any], files: Iterable[Any]) -> None:
        config = SavedConfig.from_dict(fields)
        self._groups = {name: group for group in config.groups for name in group.names}
        self._aliases = config.aliases
        self._loaders = find_loaders(config.layers, config.backends)
        opened: list[Any] = [
            safe_open(file, framework="pt") for file in files if str(file).endswith(".safetensors")
        ]
        self._files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118 (not iterable)
        for name, group in self._groups.items():
            self._check(name, group)

    @property
    def keys(self) -> set[str]:
        """The tensors that the library is to pass over."""
        own = {f"{name}.{key}" for name, group in self._groups.items() for key in group.tensors}
        guards = (key for key in self._files if is_holder_guard(key, self._files))
        return own | {key for key in guards if self._files[key].get_slice(key).get_shape() == [1]}

    def hold_places(self, model: nn.Module, *, is_saved_class: bool = True) -> None:
        """Another class than the saved one, such as the model without its head, may lack some layers."""
        here = {name: _name_in(model, name) for name in (*self._groups, *self._aliases)}
        aliases = {here[alias]: here[first] for alias, first in self._aliases.items()}
        # A class may tie a head to a table that was saved without one.
        for head, table in getattr(model, "all_tied_weights_keys", {}).items():
            rows = f"{table.removesuffix('.weight')}.{ROWS}"
            if rows in here.values() and head not in self._files and not is_saved_class:
                aliases.setdefault(head.removesuffix(".weight"), aliases.get(rows, rows))
        with opened_as_saved(model, [here[name] for name in self._groups], aliases):
            sites = {name: site for site in find_layers(model).values() for name in site.names}
            self._hold(model, {name: sites.get(here[name]) for name in self._groups}, is_saved_class)
        self._shapes = {key: tensor.shape for key, tensor in model.named_parameters()}

    def _hold(self, model: nn.Module, found: Mapping[str, Site | None], is_saved_class: bool) -> None:
        absent = [name for name, site in found.items() if site is None]
        if absent and (is_saved_class or len(absent) == len(found)):
            raise CheckpointError(
                f"{type(model).__name__} has no layer {absent[0]!r}; load the class that was saved, with the "
                "version of its library that saved it"
            )
        for name, site in found.items():
            if site is not None:
                original, entries = site.module, self._groups[name].tensors.values()
                size = sum(math.prod(each.shape) * getattr(torch, each.dtype).itemsize for each in entries)
                guard = original.get_parameter("weight").new_empty(1)
                Placeholder(site, guard, size, functools.partial(self._rebuild, name, site, original))

    def finish(self, model: nn.Module) -> None:
        # With a quantizer at work transformers checks no shapes, so it would take a guard for a weight.
        for key, tensor in model.named_parameters():
            if tensor.shape != self._shapes.get(key, tensor.shape):
                raise CheckpointError(
                    f"{key!r} was saved with the shape {list(tensor.shape)}, but has "
                    f"{list(self._shapes[key])} here; use the config.json that was saved with it"
                )
        with torch.inference_mode(False), torch.no_grad():
            replace_placeholders(model)
            release_mapped_files(model)
            finalize_loaded(model, self._loaders.values())

    def _check(self, name: str, group: LayerGroup) -> None:
        for key in (f"{name}.{key}" for key in (GUARD, *group.tensors)):
            if key not in self._files:
                raise CheckpointError(f"the tensor {key!r} is missing; restore the files or save again")
        for key, tensor in self._stored(name).items():
            if (found := TensorEntry.of(tensor)) != (saved := group.tensors[key]):
                raise CheckpointError(
                    f"the tensor '{name}.{key}' is {found.dtype} {found.shape}, but was saved as "
                    f"{saved.dtype} {saved.shape}; restore the files or save again"
                )

    def _stored(self, name: str) -> dict[str, Tensor]:
        """Mapped from their files."""
        paths = {key: f"{name}.{key}" for key in self._groups[name].tensors}
        return {key: self._files[path].get_tensor(path) for key, path in paths.items()}

    def _rebuild(
        self, name: str, site: Site, original: nn.Module, device: torch.device, dtype: torch.dtype
    ) -> nn.Module:
        entry = self._groups[name].layer
        tensors = {key: each.to(device, copy=True) for key, each in without_guard(self._stored(name)).items()}
        # The bias alone follows a change of dtype.
        if dtype != getattr(torch, entry.dtype, None) and "bias" in tensors:
            tensors["bias"] = tensors["bias"].to(dtype)
        site.put(original)
        entry = replace(entry, dtype=str(dtype).removeprefix("torch."))
        return rebuild_layer(site, entry, self._loaders[name], tensors, device)


def _prefix(model: nn.Module) -> str:
    return f"{getattr(model, 'base_model_prefix', '')}."


def _name_in(model: nn.Module, saved: str) -> str:
    """A saved layer's name in this model, which may have gained or lost a head around the saved one."""
    spellings = (saved, saved.removeprefix(_prefix(model)), _prefix(model) + saved)
    return next((name for name in spellings if name.partition(".")[0] in model._modules), saved)
