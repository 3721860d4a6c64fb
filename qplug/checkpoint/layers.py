"""Describes compressed layers for the manifest, and has their backends rebuild them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint.manifest import LayerEntry
from qplug.compress.replace import fit, fuse_model
from qplug.compress.walk import PlainLayer, Site, plain_layer, weight_shape
from qplug.errors import CheckpointError, QplugError, one_line
from qplug.layers.base import RUNNER_DTYPES
from qplug.layers.label import LayerLabel, label_of
from qplug.registry import BACKENDS, Plugin, load_plugin, plugin_names
from qplug.variants.options import build_options, option_names
from qplug.variants.resolve import describe_backend, missing_libraries


@dataclass(frozen=True)
class Loader:
    """A backend with one set of options."""

    plugin: Plugin
    options: Any

    def build(
        self, layer: PlainLayer, name: str, tensors: Mapping[str, Tensor], device: torch.device
    ) -> nn.Module:
        """`layer` is on the meta device. Raises whatever the backend does."""
        hook = self.plugin.hook
        if self.plugin.implements("qplug_load_layer"):
            module = hook.qplug_load_layer(layer=layer, name=name, options=self.options, tensors=tensors)
        else:
            # Such a backend gets one random layer at a time, and the saved tensors replace what it makes.
            layer.to_empty(device=device)
            generator = torch.Generator(device).manual_seed(0)
            for parameter in layer.parameters():
                parameter.normal_(std=0.02, generator=generator)
            module = hook.qplug_quantize_layer(layer=layer, name=name, options=self.options, statistics=None)
            if isinstance(module, nn.Module):
                module.load_state_dict(tensors, assign=True)
        if not isinstance(module, nn.Module):
            raise ValueError(f"the backend returned {module!r} and no module")
        if differing := module.state_dict().keys() ^ tensors.keys():
            raise ValueError(f"the tensor {min(differing)!r} is missing or unexpected")
        if any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers())):
            raise ValueError("the backend left a tensor on the meta device")
        return module


def describe_layer(module: nn.Module, label: LayerLabel) -> LayerEntry:
    dtype = str(_dtype_of(module, label)).removeprefix("torch.")
    return LayerEntry(label.backend, label.options, list(label.shape), dtype)


def _dtype_of(module: nn.Module, label: LayerLabel) -> torch.dtype:
    """The layer's present dtype, for the model may have been cast since it was quantized."""
    floats = (tensor.dtype for tensor in module.parameters() if tensor.dtype in RUNNER_DTYPES)
    dtype: torch.dtype = vars(module).get("_weight_dtype") or next(floats, label.dtype)
    return dtype


def find_loaders(layers: Mapping[str, LayerEntry], packages: Mapping[str, str]) -> dict[str, Loader]:
    """The loader of each layer. Layers with the same backend and options share one."""
    keys = {name: (entry.backend, *entry.options.items()) for name, entry in layers.items()}
    examples = {key: layers[name] for name, key in keys.items()}
    loaders = {key: _loader(entry, packages.get(entry.backend)) for key, entry in examples.items()}
    return {name: loaders[key] for name, key in keys.items()}


def rebuild_layer(
    site: Site, entry: LayerEntry, loader: Loader, tensors: Mapping[str, Tensor], device: torch.device
) -> nn.Module:
    """The module for `site.put`. The model is unchanged."""
    if label_of(site.module) is not None:
        raise CheckpointError(f"the layer {site.name!r} is already compressed; pass a float model as model=")
    if list(shape := weight_shape(site.module)) != entry.shape:
        raise CheckpointError(
            f"the layer {site.name!r} was saved with the shape {entry.shape}, but has {list(shape)} here"
        )
    dtype = getattr(torch, entry.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"the layer {site.name!r} has the unknown dtype {entry.dtype!r}")
    layer = plain_layer(site.module).to("meta", dtype)
    label = LayerLabel.of(layer, entry.backend, entry.options)
    try:
        module = loader.build(layer, site.name, tensors, device)
    except Exception as error:
        raise CheckpointError(
            f"{entry.backend} cannot load the layer {site.name!r}: {one_line(error)}"
        ) from error
    fit(module, site, layer, label)
    return module


def finalize_loaded(model: nn.Module, loaders: Iterable[Loader]) -> None:
    """The work that spans layers, which is not saved."""
    for loader in {id(loader): loader for loader in loaders}.values():
        loader.plugin.hook.qplug_finalize_model(model=model, options=loader.options)
    fuse_model(model)


@torch.no_grad()
def check_rebuilds(module: nn.Module, name: str, label: LayerLabel, loader: Loader) -> None:
    """Refuse to save a layer that would come back wrong because its backend has no `qplug_load_layer`."""
    if loader.plugin.implements("qplug_load_layer"):
        return
    tensors = module.state_dict()
    device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
    dtype = _dtype_of(module, label)
    layer = label.meta_layer().to(dtype)
    shape = (2, layer.in_features) if isinstance(layer, nn.Linear) else (1, layer.in_channels, *_reach(layer))
    input = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    try:
        rebuilt = loader.build(layer, name, tensors, device).train(module.training)
        torch.testing.assert_close(rebuilt.forward(input), module.forward(input), equal_nan=True)
    except Exception as error:
        raise CheckpointError(
            f"the layer {name!r} cannot be rebuilt from its state_dict() alone, so the backend "
            f"{label.backend!r} needs the hook qplug_load_layer ({one_line(error)})"
        ) from error


def _reach(layer: nn.Conv2d) -> list[int]:
    """A height and a width that are enough for the kernel and for every mode of padding."""
    padding = max(layer._reversed_padding_repeated_twice)
    return [size * step + padding for size, step in zip(layer.kernel_size, layer.dilation, strict=True)]


def _loader(entry: LayerEntry, package: str | None) -> Loader:
    name = entry.backend
    if name not in plugin_names(BACKENDS):
        source = f"install {package}" if package else "install the plugin that provides it"
        raise CheckpointError(f"this model needs the backend {name!r}, which is not installed; {source}")
    try:
        plugin = load_plugin(BACKENDS, name)
        description = describe_backend(plugin)
        if missing := missing_libraries(description):
            raise CheckpointError(missing)
        if unknown := entry.options.keys() - option_names(description.options):
            raise CheckpointError(f"it has no option {min(unknown)!r}; install {package or 'a newer one'}")
        return Loader(plugin, description.options and build_options(description.options, entry.options))
    except QplugError as error:
        raise CheckpointError(f"the backend {name!r} cannot load this model: {error}") from error
