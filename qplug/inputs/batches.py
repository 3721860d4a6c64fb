"""A batch is a tensor, a tuple of arguments or a dict of keyword arguments."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from qplug.errors import UsageError

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_batch(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The call `model(*args, **kwargs)` as a batch. One with both kinds of argument becomes a dict."""
    if not (args and kwargs):
        return args or dict(kwargs)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if len(names) < len(args):
        raise UsageError(
            f"{type(model).__name__}.forward does not name its arguments; pass all by position or all by name"
        )
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def split_batch(batch: Any) -> Call:
    """The arguments and keyword arguments of a batch. A list, as from a `DataLoader`, counts as a tuple."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple | list):
        return tuple(batch), {}
    return (batch,), {}


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to the tensors in its nested tuples, lists and dicts.

    A container in which nothing changes is returned as it is, because models pass dicts for blocks to fill.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, MutableMapping):
        changed = {key: new for key, old in value.items() if (new := map_tensors(function, old)) is not old}
        value = copy.copy(value) if changed else value
        # Item by item, since the output classes of transformers forbid `update`.
        for key, new in changed.items():
            value[key] = new
    elif isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value


def move_tensors(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)


def model_device(model: nn.Module) -> torch.device:
    """Where the model's first tensor is."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def run_batch(model: nn.Module, batch: Any) -> Any:
    """The output for a copy of the batch, which the model may write into, on the model's device."""
    device = model_device(model)
    args, kwargs = map_tensors(lambda tensor: tensor.to(device, copy=True), split_batch(batch))
    return model(*args, **kwargs)


def forked_rng(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """On leaving it, torch's generators for the CPU and for this GPU are as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
