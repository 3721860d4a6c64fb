"""Collects a model's tensors for saving, and puts saved tensors into a skeleton."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from qplug.checkpoint.tensor_files import split_ties
from qplug.compress.walk import find_layers
from qplug.errors import CheckpointError
from qplug.layers.label import label_of


def collect_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Give the `state_dict()` and the non-persistent buffers.

    Those are saved because a skeleton on the meta device has no values for them, and a cast changes them.
    """
    state = dict(model.state_dict())
    compressed = _compressed_names(model)
    transient = {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if name not in state and owner_of(name, compressed) is None
    }
    check_storable(state | transient)
    return state, transient


def with_given_values(
    model: nn.Module, state: Mapping[str, Tensor], given: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Put the `state_dict=` of `save_pretrained` in the place of the model's own. It may omit tied names."""
    check_storable(given)
    ties, compressed = split_ties(state)[1], _compressed_names(model)
    shared = {ties.get(name, name): given[name] for name in reversed(list(state)) if name in given}
    values = {}
    for name, own in state.items():
        if (first := shared.get(ties.get(name, name))) is None:
            raise CheckpointError(f"state_dict= lacks {name!r}, without which the model would not load")
        value = given.get(name, first)
        if value.shape != own.shape or (value.dtype != own.dtype and owner_of(name, compressed)):
            raise CheckpointError(
                f"state_dict= has {name!r} as {value.dtype} {list(value.shape)}, but the model has "
                f"{own.dtype} {list(own.shape)}; take it from the model's state_dict() after quantizing"
            )
        # A copy of a `state_dict()` has lost its ties.
        values[name] = first if value is first or torch.equal(value, first.to(value.device)) else value
    return values


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    )


def check_storable(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if not is_plain(tensor):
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


def _compressed_names(model: nn.Module) -> set[str]:
    return {name for site in find_layers(model).values() if label_of(site.module) for name in site.names}


def _listing(names: Collection[str]) -> str:
    return f"{min(names)!r}" + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
