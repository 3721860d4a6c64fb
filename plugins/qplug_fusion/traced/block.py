"""Decides, on each call of a block, between its own `forward` and a program that was recorded from it."""

from __future__ import annotations

import functools
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import qplug
from qplug_fusion.conditions import can_fuse
from qplug_fusion.traced.recorder import CONSTANT_TYPES, record
from qplug_fusion.traced.schedule import Program
from qplug_fusion.traced.state import BlockState, attention_choice
from qplug_fusion.traced.steps import StaleError

# Recording takes as long as many calls, so a block whose shapes or settings never settle must give up.
MAX_RECORDINGS = 64
# Fused steps round less often, which moves some codes. A wrong step moves the output by far more.
_MAX_DIFFERENCE = 0.1
# The libraries whose models take images in either memory format. Other code may `view` what a block returns.
_TAKE_CHANNELS_LAST = ("diffusers.",)


class Programs:
    """A block's programs by the description of a call, with `None` for calls that cannot be fused."""

    # With a `__dict__` these would count among the settings of a block that holds this one.
    __slots__ = ("by_call", "lock", "recordings", "state")

    def __init__(self) -> None:
        self.state: BlockState | None = None
        self.by_call: dict[Hashable, Program | None] = {}
        self.recordings = 0
        # The recorder patches the block's layers, so other threads must keep out meanwhile.
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()


def run_block(
    block: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """What `forward(*args, **kwargs)` gives, fused where that is safe."""
    like = None if torch.compiler.is_compiling() else _first_tensor(args, kwargs)
    if like is None or not can_fuse(like) or torch._C._len_torch_dispatch_stack():
        return forward(*args, **kwargs)
    programs: Programs = vars(block).get("_qplug_programs") or vars(block).setdefault(
        "_qplug_programs", Programs()
    )
    with programs.lock:
        return _run(block, programs, functools.partial(forward, *args, **kwargs), like)


def _first_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def _run(block: nn.Module, programs: Programs, call: functools.partial[Any], like: Tensor) -> Any:
    if programs.state is None or not programs.state.holds(block):
        programs.state = BlockState(block)
        programs.by_call.clear()
    tensors: list[Tensor] = []
    try:
        arguments = _without_tensors((call.args, call.keywords), tensors)
    except TypeError:
        return call()
    tensors += programs.state.tensors()
    if not (programs.state.is_plain() and (layouts := _describe(tensors, like.device))):
        return call()
    key = (arguments, layouts, attention_choice())
    if key not in programs.by_call:
        return _first_call(block, programs, key, call, tensors, like)
    if (program := programs.by_call[key]) is None:
        return call()
    try:
        return program(tensors, like)
    except StaleError:
        return _first_call(block, programs, key, call, tensors, like)


def _without_tensors(value: Any, tensors: list[Tensor]) -> Hashable:
    """The value with its tensors moved to the list. Raises `TypeError` for an object, such as a cache."""
    kind: Any = type(value)
    if kind in CONSTANT_TYPES:
        return kind, value
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    if kind not in (tuple, list, dict):
        raise TypeError(kind)
    names, items = (tuple(value), value.values()) if kind is dict else ((), value)
    return kind, names, *[_without_tensors(item, tensors) for item in items]


def _describe(tensors: Sequence[Tensor], device: torch.device) -> tuple[Hashable, ...] | None:
    """Their layouts, and which of them share a storage. `None` unless kernels can read them all."""
    first_with: dict[int, int] = {}
    described = []
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            return None
        offset = int(tensor.storage_offset())
        start = tensor.data_ptr() - offset * tensor.element_size()
        if tensor.device != device or start % 16:
            return None
        storage = first_with.setdefault(start, len(first_with))
        described.append((storage, tensor.dtype, tensor.shape, tensor.stride(), offset))
    return tuple(described)


def _first_call(
    block: nn.Module,
    programs: Programs,
    key: Hashable,
    call: Callable[[], Any],
    tensors: Sequence[Tensor],
    like: Tensor,
) -> Any:
    """Records the call, and keeps its program if that gives the same result."""
    name, state = type(block).__name__, programs.state
    assert state is not None
    if programs.recordings == MAX_RECORDINGS:
        warnings.warn(
            f"{name} has met {MAX_RECORDINGS} shapes or settings; further ones run unfused",
            stacklevel=1,
        )
    # The comparison waits for the GPU, which a capture forbids.
    if programs.recordings == MAX_RECORDINGS or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
        return call()
    programs.recordings += 1
    programs.by_call[key] = None
    with qplug.without_hub_kernels(block):
        expected, graph = record(call, tensors, state.whole_modules, state.layer_norms)
    if graph is None or not state.holds(block):
        return expected
    program = Program(graph, like, type(block).__module__.startswith(_TAKE_CHANNELS_LAST))
    result = program(tensors, like)
    differences = list(map(_difference, _tensors_in(result), _tensors_in(expected)))
    if None in differences:
        # Nothing can be learned from NaN, so the next call tries again.
        del programs.by_call[key]
    elif all(each is not None and each <= _MAX_DIFFERENCE for each in differences):
        programs.by_call[key] = program
        return result
    else:
        warnings.warn(f"{name} gives another result when it is fused, so it runs unfused", stacklevel=1)
    for layer in state.whole_modules:
        # So that no report says that it fused.
        if isinstance(layer, qplug.QuantizedLinear | qplug.QuantizedConv2d):
            layer.reset_runner()
    return expected


def _tensors_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]


def _difference(actual: Tensor, expected: Tensor) -> float | None:
    """Relative. `None` if the expected values are not finite."""
    if torch.equal(actual, expected):
        return 0.0
    size, error = (float(each.norm()) for each in (expected.float(), actual.float() - expected.float()))
    return error / max(size, 1e-30) if math.isfinite(size) else None
