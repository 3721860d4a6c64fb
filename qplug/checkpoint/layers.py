"""Describes compressed layers for the manifest, and has their backends rebuild them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from qplug.checkpoint.manifest import LayerEntry
from qplug.compress.replace import fit, fuse_model
from qplug.compress.walk import Site, plain_layer, weight_shape
from qplug.errors import CheckpointError, one_line
from qplug.layers.base import RUNNER_DTYPES
from qplug.layers.label import LayerLabel, label_of
from qplug.layers.loader import Loader, find_loader


def describe_layer(module: nn.Module, label: LayerLabel) -> LayerEntry:
    dtype = str(_dtype_of(module, label)).removeprefix("torch.")
    return LayerEntry(label.backend, label.options, list(label.shape), dtype)


def _dtype_of(module: nn.Module, label: LayerLabel) -> torch.dtype:
    """Give the layer's present dtype, for the model may have been cast since it was quantized."""
    floats = (tensor.dtype for tensor in module.parameters() if tensor.dtype in RUNNER_DTYPES)
    dtype: torch.dtype = vars(module).get("_weight_dtype") or next(floats, label.dtype)
    return dtype


def find_loaders(layers: Mapping[str, LayerEntry], packages: Mapping[str, str]) -> dict[str, Loader]:
    """Find the loader of each layer. Layers with the same backend and options share one."""
    keys = {name: (entry.backend, *entry.options.items()) for name, entry in layers.items()}
    examples = {key: layers[name] for name, key in keys.items()}
    loaders = {
        key: find_loader(entry.backend, entry.options, packages.get(entry.backend))
        for key, entry in examples.items()
    }
    return {name: loaders[key] for name, key in keys.items()}


def rebuild_layer(
    site: Site, entry: LayerEntry, loader: Loader, tensors: Mapping[str, Tensor], device: torch.device
) -> nn.Module:
    """Build the module for `site.put`. The model is unchanged."""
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
    """Redo the work that spans layers, which is not saved."""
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
    """Give a height and a width that are enough for the kernel and for every mode of padding."""
    padding = max(layer._reversed_padding_repeated_twice)
    return [size * step + padding for size, step in zip(layer.kernel_size, layer.dilation, strict=True)]
