"""Turns a model that was read from another tool's codes into the float model that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from qplug.checkpoint import libraries, unused_tensors
from qplug.checkpoint.state import owner_of
from qplug.compress.walk import find_layers
from qplug.layers.label import compressed_layers, label_of
from qplug.layers.table import ROWS
from qplug.stored_model import StoredModel


def has_read_layers(model: nn.Module) -> bool:
    return any(label.is_read for _, _, label in compressed_layers(model))


def float_model(model: Any) -> nn.Module:
    """Give a new model of its library's own modules, with stacked experts and plain tables."""
    from qplug.checkpoint.reading.assembly import assemble

    layers: dict[str, Any] = {
        name: site.module
        for site in find_layers(model).values()
        if label_of(site.module)
        for name in site.names
    }
    state = {key: each for key, each in model.state_dict().items() if owner_of(key, layers) is None}
    for name, layer in layers.items():
        # The weight is a view that decodes when it is read.
        roles = {"weight": layer.weight} | ({} if layer.bias is None else {"bias": layer.bias})
        state |= {f"{name.removesuffix('.' + ROWS)}.{role}": each for role, each in roles.items()}
    tensors: dict[str, Callable[[], Tensor]] = {key: each.detach for key, each in state.items()}
    config = libraries.diffusers_config(model) if libraries.library_of(model) == "diffusers" else model.config
    stored = StoredModel(config, tensors, getattr(model, "generation_config", None))
    floats = assemble(stored, model.device, model.dtype)
    unused_tensors.keep(floats, unused_tensors.unused_tensors(model))
    return floats
