"""What a reader builds from a model's configuration, before it fills in the exported tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import qplug

_DESCRIBE = "make model.config describe the model"


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Give each linear layer under all of its names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, nn.Linear)}


def check_fits_skeleton(model: Any, layers: Mapping[str, qplug.Codes], skeleton: Any) -> None:
    """Refuse a model that was cut or resized by hand, of which a reader would load another."""
    modules = dict(model.named_modules(remove_duplicate=False))
    _check_biases(modules, skeleton)
    shapes = {modules[name]: codes.values.shape for name, codes in layers.items()}
    state = model.state_dict()
    # A class may leave a part out by an argument, as BERT does its pooler.
    optional = tuple(
        f"{name}.{part}.".lstrip(".")
        for name, module in modules.items()
        for part, value in (vars(module) | module._modules).items()
        if value is None
    )
    for key, expected in skeleton.state_dict().items():
        owner, _, role = key.rpartition(".")
        module = modules.get(owner)
        if role in getattr(module, "former_parameters", ()) or (module in shapes and role != "weight"):
            continue
        shape = shapes[module] if module in shapes else getattr(state.get(key), "shape", None)
        if shape != expected.shape and not (module is None and key.startswith(optional)):
            found = "lacks it" if shape is None else f"has {list(shape)}"
            raise qplug.UsageError(
                f"the configuration asks for {key!r} of the shape {list(expected.shape)}, but the model "
                f"{found}; {_DESCRIBE}"
            )


def _check_biases(modules: Mapping[str, nn.Module], skeleton: Any) -> None:
    for name, layer in linear_layers(skeleton).items():
        if name in modules and (getattr(modules[name], "bias", None) is None) != (layer.bias is None):
            wish = "no bias" if layer.bias is None else "a bias"
            raise qplug.UsageError(f"the configuration asks for {wish} in {name!r}; {_DESCRIBE}")


def tied_layers(skeleton: Any) -> list[str]:
    """Name the layers whose weight transformers joins to another, which it can do only with floats."""
    layers, ties = linear_layers(skeleton), skeleton.all_tied_weights_keys
    uses, tied = Counter(layers.values()), {*ties, *ties.values()}
    return [name for name, layer in layers.items() if uses[layer] > 1 or f"{name}.weight" in tied]


def layers_read_on_loading(skeleton: Any) -> list[str]:
    """Name the layers whose `.weight` the architecture's initializers read. A packed layer has none.

    `from_pretrained` runs the initializers over what it has loaded, so this finds out by running them.
    """
    layers = linear_layers(skeleton)
    hidden = {layer: layer._parameters.pop("weight") for layer in set(layers.values())}
    for module in skeleton.modules():
        module._is_hf_initialized = False
    while True:
        try:
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                skeleton.initialize_weights()
            break
        except AttributeError as error:
            if not isinstance(reader := error.obj, nn.Linear) or reader not in hidden:
                raise
            reader._parameters["weight"] = hidden.pop(reader)
    for layer, weight in hidden.items():
        layer._parameters["weight"] = weight
    return [name for name, layer in layers.items() if layer not in hidden]
