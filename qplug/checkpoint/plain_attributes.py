"""Tensors that a module holds without registering them, alone or in lists, tuples and dictionaries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint.state import is_plain, owner_of
from qplug.layers.holder import Holder
from qplug.layers.label import compressed_layers

_BOOKKEEPING = frozenset(vars(nn.Module()))


def collect_attributes(model: nn.Module) -> dict[str, Tensor]:
    """Name each as a buffer would be named. An item of a container has its index or its key after a dot."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return {
        name: tensor
        for _, path, value in _attributes(model)
        for name, tensor in _tensors_in(path, value)
        if id(tensor) not in registered and _is_storable(tensor)
    }


def assign_attributes(
    model: nn.Module, tensors: Mapping[str, Tensor], device: torch.device, *, only_empty: bool
) -> None:
    """Put saved tensors in. One that has values in the model passes its device on to its replacement.

    only_empty: whether to fill only those on the meta device. A library computes the others from its
        configuration, or uses them as caches that go with state which is not saved.
    """

    def filled(path: str, value: Any) -> Any:
        if type(value) is dict:
            value.update({key: filled(f"{path}.{key}", item) for key, item in value.items()})
        elif type(value) is list:
            value[:] = (filled(f"{path}.{index}", item) for index, item in enumerate(value))
        elif type(value) is tuple:
            return tuple(filled(path, list(value)))
        elif path in tensors and isinstance(value, Tensor) and (value.is_meta or not only_empty):
            return tensors[path].to(device if value.is_meta else value.device)
        return value

    for module, path, value in list(_attributes(model)) if tensors else ():
        if any(name in tensors for name, _ in _tensors_in(path, value)):
            vars(module)[path.rpartition(".")[2]] = filled(path, value)
    modules = {} if only_empty else dict(model.named_modules())
    # These were set after the model was built.
    for path, tensor in tensors.items():
        owner, _, attribute = path.rpartition(".")
        if owner in modules and getattr(modules[owner], attribute, None) is None:
            setattr(modules[owner], attribute, tensor)


def _is_storable(tensor: Tensor) -> bool:
    """A result of the last call is no part of the model, and a skeleton must bring what no file can hold."""
    return is_plain(tensor) and tensor.is_leaf and not tensor.is_meta and tensor.dtype != torch.complex128


def _attributes(model: nn.Module) -> Iterator[tuple[nn.Module, str, object]]:
    """Leave out what qplug and torch's own hooks derive from the stored tensors."""
    compressed = {name for name, _, _ in compressed_layers(model)}
    for name, module in model.named_modules():
        if name in compressed or owner_of(name, compressed) or isinstance(module, Holder):
            continue
        for attribute, value in vars(module).items():
            is_derived = f"{attribute}_v" in module._parameters or f"{attribute}_orig" in module._parameters
            if not (attribute in _BOOKKEEPING or attribute.startswith("_qplug") or is_derived):
                yield module, f"{name}.{attribute}".lstrip("."), value


def _tensors_in(path: str, value: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif type(value) in (dict, list, tuple) and id(value) not in within:
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _tensors_in(f"{path}.{key}", item, (*within, id(value)))
