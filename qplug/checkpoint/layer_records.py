"""Gives a layer that was just compressed as plain data, from which another process can rebuild it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint.state import is_plain
from qplug.compress.memory import memory_of
from qplug.compress.replace import PlannedVariant, fit
from qplug.compress.walk import Site
from qplug.inputs.batches import model_device
from qplug.layers.label import LayerLabel, label_of
from qplug.layers.loader import Loader, find_loader
from qplug.records import Skip

_NOTE = "qplug_note"

Record = dict[str, Any]


def can_rebuild(planned: PlannedVariant) -> bool:
    """Only its own hook can be trusted to rebuild a backend's layer."""
    return planned.resolved.plugin.implements("qplug_load_layer")


def bias_memory(layer: nn.Module) -> object:
    bias = layer._parameters.get("bias")
    return None if bias is None else memory_of(bias)


def record_of(result: nn.Module | Skip, float_bias: object) -> Record | None:
    """`float_bias` is the `bias_memory` of the float layer. `None` is for what a checkpoint cannot hold."""
    if isinstance(result, Skip):
        return {"skip": result.reason}
    state = result.state_dict()
    if not all(map(is_plain, state.values())):
        return None
    # It may be tied to another module's, which a save must see.
    shares_bias = "bias" in state and memory_of(state["bias"]) == float_bias
    tensors = {key: _whole(each) for key, each in state.items() if not (key == "bias" and shares_bias)}
    return {
        "label": vars(label_of(result)),
        "tensors": tensors,
        "shares_bias": shares_bias,
        "attributes": {_NOTE: vars(result)[_NOTE]} if _NOTE in vars(result) else {},
    }


def _whole(tensor: Tensor) -> Tensor:
    """torch would save all that a view is a part of."""
    return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()


class Rebuilder:
    """Finds each backend only once."""

    def __init__(self) -> None:
        self._loader = functools.cache(_loader)

    def __call__(self, record: Record, site: Site) -> nn.Module | Skip:
        """Give what replaces the float layer at `site`, on that one's device."""
        if "skip" in record:
            return Skip(record["skip"])
        original = site.module
        label, device = LayerLabel(**record["label"]), model_device(original)
        tensors = {key: tensor.to(device) for key, tensor in record["tensors"].items()}
        if record["shares_bias"]:
            tensors["bias"] = original.get_parameter("bias").detach()
        layer, loader = (
            label.meta_layer().train(original.training),
            self._loader(label.backend, *label.options.items()),
        )
        with torch.no_grad():
            module = loader.build(layer, site.name, tensors, device)
        fit(module, site, layer, label)
        vars(module).update(record["attributes"])
        return module


def _loader(backend: str, *options: tuple[str, str]) -> Loader:
    return find_loader(backend, dict(options))
