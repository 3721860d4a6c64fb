"""The two functions that a pickled model names, so that layer classes and mixins are free to move.

Users' files hold the path of this module and the arguments of `rebuild_layer` and `new_mixed_module`.
Never move or change those.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from qplug.errors import CheckpointError
from qplug.layers.label import LayerLabel, set_label
from qplug.layers.loader import find_loader
from qplug.registry import FUSIONS, load_plugin, plugin_names

# Each `Mixin` that has a `pickled_as` enters itself here when it is defined.
MIXINS: dict[str, Any] = {}
_MODULES_WITH_MIXINS = ("experts", "foreign_linear", "padded_encoder", "table")


def rebuild_layer(label_fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
    """Have a backend build a layer from its label and its `state_dict()`, as it does for a checkpoint."""
    label = LayerLabel(**label_fields)
    loader = find_loader(label.backend, label.options)
    if not loader.plugin.implements("qplug_load_layer"):
        raise CheckpointError(f"the backend {label.backend!r} needs the hook qplug_load_layer")
    detached = {name: tensor.detach() for name, tensor in tensors.items()}
    layer = loader.build(label.meta_layer(), "", detached, next(iter(tensors.values())).device)
    set_label(layer, label)
    return layer


def new_mixed_module(mixin: Any, own: type, *earlier: Any) -> Any:
    """Make an empty module of the class `own` with mixins, the latest first."""
    for each in reversed((mixin, *earlier)):
        own = _find_mixin(each)._mixed_class(own)
    return object.__new__(own)


def _find_mixin(mixin: Any) -> Any:
    """A mixin is given as itself or by its `pickled_as`."""
    if isinstance(mixin, str) and mixin not in MIXINS:
        for module in _MODULES_WITH_MIXINS:
            importlib.import_module(f"qplug.layers.{module}")
        if mixin in plugin_names(FUSIONS):
            # A fusion imports its classes only when it is first given a model.
            load_plugin(FUSIONS, mixin).hook.qplug_fuse_model(model=nn.Module())
        if mixin not in MIXINS:
            raise CheckpointError(f"this model needs the fusion {mixin!r}, which is not installed")
    return MIXINS.get(mixin, mixin)


def reduce_to_saved_form(layer: nn.Module, label: LayerLabel) -> tuple[Any, ...] | None:
    """Give pickle's recipe for a layer, or `None` if its backend would not bring the same layer back.

    Only a trial shows which attributes the backend sets. The others, such as hooks, go into the pickle.
    """
    arguments = vars(label), dict(layer.state_dict(keep_vars=True))
    try:
        trial = rebuild_layer(*arguments)
    except Exception:
        # A backend may raise anything, as for a tensor that the user has added or that is offloaded.
        return None
    if type(trial) is not type(layer) or trial._buffers.keys() != layer._buffers.keys():
        return None
    state: dict[str, Any] = layer.__getstate__()
    added = {name: value for name, value in state.items() if not _has_equal(trial, name, value)}
    # The bias goes in as the object that it is, since another module or an optimizer may hold it too.
    added["_parameters"] = state["_parameters"]
    added.pop("_buffers", None)
    return rebuild_layer, arguments, added


def _has_equal(module: nn.Module, name: str, value: object) -> bool:
    try:
        return name in vars(module) and (vars(module)[name] == value) is True
    except (RuntimeError, ValueError):
        # A container of tensors or arrays cannot be compared.
        return False
