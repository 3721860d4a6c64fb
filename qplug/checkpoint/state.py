"""Collects a model's tensors for saving, and puts saved tensors into a skeleton."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from qplug.compress.walk import find_layers
from qplug.errors import CheckpointError
from qplug.layers.label import label_of


def collect_state(model: nn.Module) -> tuple[dict[str, Tensor], list[str]]:
    """All tensors to save, and the names of those that are non-persistent buffers.

    Those are saved because a skeleton on the meta device has no values for them, and a cast changes them.
    """
    state = dict(model.state_dict())
    sites = find_layers(model).values()
    compressed = tuple(f"{name}." for site in sites if label_of(site.module) for name in site.names)
    transient = {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if name not in state and not name.startswith(compressed)
    }
    state |= transient
    check_storable(state)
    return state, list(transient)


def check_storable(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if (
            type(tensor) not in (Tensor, nn.Parameter)
            or tensor.layout != torch.strided
            or tensor.is_quantized
        ):
            raise CheckpointError(f"cannot save {name!r}: safetensors holds only plain, dense tensors")
        if tensor.is_meta:
            raise CheckpointError(f"cannot save {name!r}: it is on the meta device; save before offloading")


def check_fit(
    model: nn.Module, tensors: Mapping[str, Tensor], transient: Collection[str], replaced: Collection[str]
) -> None:
    """Raise unless `tensors` are exactly what the skeleton needs outside the layers named in `replaced`."""
    needed = {name: value for name, value in model.state_dict().items() if owner_of(name, replaced) is None}
    # Libraries add and drop non-persistent buffers between releases, so those need not match.
    empty = {name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.is_meta}
    hint = "pass the model that was saved, adapters included, as qplug.load(folder, model=skeleton)"
    if missing := (needed.keys() | empty) - tensors.keys():
        raise CheckpointError(f"the model needs {_listing(missing)}, which was not saved; {hint}")
    if unexpected := tensors.keys() - needed.keys() - set(transient):
        raise CheckpointError(f"the model has no place for the saved {_listing(unexpected)}; {hint}")
    for name, tensor in needed.items():
        if tensors[name].shape != tensor.shape:
            saved, here = list(tensors[name].shape), list(tensor.shape)
            raise CheckpointError(f"{name!r} was saved with the shape {saved}, but has {here} here; {hint}")


def assign_state(model: nn.Module, tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """Make `tensors` the model's own. Names that share a tensor come to share a parameter."""
    parameters: dict[int, nn.Parameter] = {}
    state = dict(tensors)
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name in tensors:
            state[name] = parameters.setdefault(id(tensors[name]), nn.Parameter(tensors[name], False))
    persistent = model.state_dict().keys()
    model.load_state_dict(state, strict=False, assign=True)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in persistent:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, tensors.get(name, buffer).to(device))


def owner_of(name: str, layers: Collection[str]) -> str | None:
    """The one of `layers` that the tensor of this name belongs to."""
    while name := name.rpartition(".")[0]:
        if name in layers:
            return name
    return None


def _listing(names: Collection[str]) -> str:
    return f"{min(names)!r}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
