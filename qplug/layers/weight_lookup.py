"""Lets diffusers' LoRA loader for Flux find compressed layers, which it looks up in the `state_dict()`."""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from typing import Any

from torch import nn

from qplug.layers.label import compressed_layers


class _StateDict(OrderedDict[str, Any]):
    """Answers `state["NAME.weight"]` with that layer's `.weight`, and lists only stored tensors."""

    model: weakref.ref[nn.Module]

    def __missing__(self, key: str) -> Any:
        name, _, attribute = str(key).rpartition(".")
        if attribute == "weight" and (model := self.model()) is not None:
            # An adapter that is already there wraps the layer, and passes its weight on.
            with contextlib.suppress(AttributeError):
                return model.get_submodule(name).weight
        raise KeyError(key)

    def copy(self) -> Any:
        return OrderedDict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # A plain one, so that a saved file loads with `weights_only` and without qplug.
        attributes = {name: value for name, value in vars(self).items() if name != "model"}
        return OrderedDict, (), attributes, None, iter(self.items())


def allow_weight_lookup(model: nn.Module) -> None:
    """Acts on each diffusers model within `model` that holds a compressed layer. May be called again."""
    for module in model.modules():
        takes_loras = hasattr(type(module), "load_lora_adapter")
        is_new = _with_lookup not in module._state_dict_hooks.values()
        if takes_loras and is_new and any(compressed_layers(module)):
            # A hook of the public kind may not return another dictionary.
            module._register_state_dict_hook(_with_lookup)


def _with_lookup(model: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> _StateDict:
    result = _StateDict(state)
    vars(result).update(getattr(state, "__dict__", {}), model=weakref.ref(model))
    return result
