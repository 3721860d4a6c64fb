"""The bytes that a model really holds, and the most that a call needs."""

from __future__ import annotations

import gc
import itertools
import os
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Through these, everything in the process can be reached.
_NOT_FOLLOWED = (type, types.ModuleType, types.FrameType, types.BuiltinFunctionType, types.CodeType)
# At any lower level the profiler announces each start and stop on standard error.
_SILENT_PROFILER = "6"


def held_bytes(model: nn.Module) -> int:
    """All memory that the model keeps alive, shared storage once, whether registered with torch or not.

    A module that has `qplug_extra_bytes` is taken at its word for what it holds beside its own tensors.
    """
    # Asking may build a runner, and so release a buffer.
    extra = sum(getattr(module, "qplug_extra_bytes", 0) for module in _declaring(model))
    return stored_bytes(model) + extra


def stored_bytes(model: nn.Module) -> int:
    """`held_bytes` without the run-time copies that modules declare. A freed buffer counts in full."""
    spans = []
    total = 0
    for block in _reachable_blocks(model):
        if isinstance(block, np.ndarray):
            spans.append(("cpu", block.ctypes.data, block.nbytes))
        elif _is_freed(block) or block.is_mkldnn:
            total += block.numel() * block.element_size()
        elif not block.is_meta:
            storage = block.untyped_storage()
            spans.append((str(block.device), storage.data_ptr(), storage.nbytes()))
    # Distinct storages can overlap, as slices of one mapped file do.
    for _, on_device in itertools.groupby(sorted(spans), key=lambda span: span[0]):
        covered = 0
        for _, start, size in on_device:
            total += max(0, start + size - max(start, covered))
            covered = max(covered, start + size)
    return total


def bits_per_weight(layers: Iterable[nn.Module], weights: int) -> float:
    """What compressed layers store for each of the `weights` that they stand for, biases aside."""
    together = nn.ModuleList(layers)
    biases = [getattr(layer, "bias", None) for layer in together]
    bias_bytes = sum(bias.nbytes for bias in biases if isinstance(bias, Tensor))
    return 8 * (stored_bytes(together) - bias_bytes) / weights


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that hold the values of a wrapper subclass or of a sparse tensor."""
    if is_traceable_wrapper_subclass(tensor):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for wrapped in inner for part in plain_parts(wrapped)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor] if tensor.is_mkldnn or _has_storage(tensor) else []


def call_peak_bytes(call: Callable[[], Any], device: torch.device) -> int | None:
    """The most memory that a call adds to what is already allocated, or `None` if the device cannot say."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or torch._C._autograd._profiler_enabled():
        return None
    # The CPU allocator keeps no statistics, and the resident set never shrinks, but the profiler hears of
    # every allocation.
    os.environ.setdefault("KINETO_LOG_LEVEL", _SILENT_PROFILER)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))


def _has_storage(tensor: Tensor) -> bool:
    """A wrapper subclass that does not say what it wraps has a storage of the full size with no memory."""
    try:
        return tensor.is_meta or tensor.untyped_storage().data_ptr() != 0
    except (RuntimeError, NotImplementedError):
        return False


def _declaring(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if _declares(module))


def _declares(value: object) -> bool:
    # Asking the instance would build a runner, and would follow a wrapper to the layer inside it.
    name = "qplug_extra_bytes"
    return isinstance(value, nn.Module) and (hasattr(type(value), name) or name in vars(value))


def _is_freed(value: object) -> bool:
    """Whether it stands for a buffer that a runner holds. Asking for its storage would bring that back."""
    return hasattr(type(value), "qplug_is_freed")


def _reachable_blocks(model: nn.Module) -> Iterator[Tensor | np.ndarray[Any, Any]]:
    """Libraries keep scales in attributes of tensors, in state objects and in closures: look everywhere."""
    # Holding each object keeps its id and its address from being given to another.
    seen: dict[int, object] = {}
    waiting: list[object] = [model]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or issubclass(type(value), _NOT_FOLLOWED):
            continue
        seen[id(value)] = value
        if _is_freed(value):
            yield cast(Tensor, value)
            continue
        if isinstance(value, Tensor):
            yield from plain_parts(value)
        elif isinstance(value, np.ndarray) and value.base is None:
            yield value
        waiting.extend(_referents(value))


def _referents(value: Any) -> Iterable[object]:
    if _declares(value):
        return [*value._parameters.values(), *value._buffers.values(), *value._modules.values()]
    if isinstance(value, Tensor):
        return vars(value).values()
    if isinstance(value, np.ndarray):
        return [value.base]
    if isinstance(value, torch.ScriptObject):
        return [value.__getstate__()] if "__getstate__" in cast(Any, value)._method_names() else []
    if isinstance(value, types.FunctionType):
        # torch.compile's closures lead to its caches, and hold no weights.
        return () if value.__globals__.get("__package__") == "torch._dynamo" else value.__closure__ or ()
    return gc.get_referents(value)
