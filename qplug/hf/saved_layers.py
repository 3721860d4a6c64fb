"""Reads the compressed layers of a saved model, while its library loads everything else.

The `dtype` of `from_pretrained` sets that of the activations, the biases and the float layers. Codes and
scales stay as they were saved.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from qplug.checkpoint import unused_tensors
from qplug.checkpoint.fused_projections import fuse_as_saved
from qplug.checkpoint.layers import finalize_loaded, find_loaders, rebuild_layer
from qplug.checkpoint.library_form import (
    GUARD,
    LayerGroup,
    SavedConfig,
    TensorEntry,
    is_holder_guard,
    without_guard,
)
from qplug.checkpoint.manifest import verify_files
from qplug.compress.holders import opened_as_saved
from qplug.compress.memory import release_mapped_files
from qplug.compress.walk import Site, find_layers
from qplug.errors import CheckpointError
from qplug.hf.placeholder import Placeholder, replace_placeholders
from qplug.layers.experts import kind_of_experts, stack_of
from qplug.layers.table import ROWS


class SavedLayers:
    """Raises `CheckpointError` for a missing backend, an altered file, or a missing or misshapen tensor."""

    def __init__(self, fields: Mapping[str, Any], files: Iterable[Any]) -> None:
        config = SavedConfig.from_dict(fields)
        self._groups = {name: group for group in config.groups for name in group.names}
        self._aliases = config.aliases
        self._loaders = find_loaders(config.layers, config.backends)
        self._fused = config.fused_projections
        paths = [Path(file) for file in files if str(file).endswith(".safetensors")]
        self._unused = _verify(paths, config) if config.files and paths else {}
        opened: list[Any] = [safe_open(path, framework="pt") for path in paths]
        self._files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118 (not iterable)
        for name, group in self._groups.items():
            self._check(name, group)

    @property
    def keys(self) -> set[str]:
        """The tensors that the library is to pass over."""
        own = {f"{name}.{key}" for name, group in self._groups.items() for key in group.tensors}
        guards = (key for key in self._files if is_holder_guard(key, self._files))
        return own | {key for key in guards if self._files[key].get_slice(key).get_shape() == [1]}

    def hold_places(self, model: nn.Module, rename: Callable[[str], str] | None = None) -> None:
        """Put a placeholder in each saved layer's place.

        rename: for another class than the saved one, how that spells a saved tensor's name. Such a class,
            as the model without its head, may lack some layers.
        """
        is_saved_class = rename is None
        fuse_as_saved(model, self._fused)
        modules = dict(model.named_modules(remove_duplicate=False))
        here = {name: _name_in(modules, name, rename) for name in (*self._groups, *self._aliases)}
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
        self._dtypes = {} if is_saved_class else _planned_dtypes(model)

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
            # Nor does it cast a tensor that it has renamed.
            if tensor.dtype != self._dtypes.get(key, tensor.dtype):
                tensor.data = tensor.data.to(self._dtypes[key])
        if self._unused is not None:
            unused_tensors.keep(model, self._unused)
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


def _verify(paths: Sequence[Path], config: SavedConfig) -> dict[str, Tensor] | None:
    """Check that these are the files that the configuration was saved with, which may have been read earlier.

    Returns the save's unused tensors, or `None` if they were not fetched from the hub.
    """
    folder = paths[0].parent
    if strangers := [path for path in paths if path.name not in config.files]:
        raise CheckpointError(f"{strangers[0]} was not saved with this config.json; restore it or save again")
    spare = [name for name in config.files if name.startswith(unused_tensors.STEM) and "/" not in name]
    fetched = [name for name in spare if (folder / name).exists()]
    verify_files(folder, config.files, [*(path.name for path in paths), *fetched])
    return unused_tensors.map_saved(folder / name for name in spare) if fetched == spare else None


def _planned_dtypes(model: Any) -> dict[str, torch.dtype]:
    """Give the dtypes of the skeleton's parameters, but for those that transformers keeps in FP32."""
    kept = model._get_dtype_plan(model.dtype)
    return {
        key: tensor.dtype
        for key, tensor in model.named_parameters()
        if not any(re.search(pattern.replace("*", ".*"), key) for pattern in kept)
    }


def _name_in(modules: Mapping[str, nn.Module], saved: str, rename: Callable[[str], str] | None) -> str:
    """Give a saved layer's name in a model that may have gained or lost a head or a tower."""
    if rename is None:
        return saved
    prefix = f"{getattr(modules[''], 'base_model_prefix', '')}."
    for name in (saved, rename(f"{saved}.{GUARD}").removesuffix(f".{GUARD}")):
        for spelling in (name, name.removeprefix(prefix), prefix + name):
            stack = modules.get(stack_of(spelling))
            if spelling.removesuffix(f".{ROWS}") in modules or (stack is not None and kind_of_experts(stack)):
                return spelling
    return saved
