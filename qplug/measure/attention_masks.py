"""Has transformers choose the same attention in a CUDA graph or a compiled model as it does eagerly.

Eagerly it reads from the GPU whether a batch is padded or packed, and if it is neither builds no mask, which
lets flash attention run. Under capture or compiling it cannot read, so it builds a mask, and attention can
take several times as long. Here it makes its eager choice: a compiled model leaves the graph to read, and a
capture is told what an eager call read.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MODULE = "transformers.masking_utils"
_CHOICES = ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa", "find_packed_sequence_indices")

_patching = threading.RLock()
_reads: ContextVar[MaskReads | None] = ContextVar("mask_reads", default=None)
_choosing = ContextVar("choosing_a_mask", default=False)


class MaskReads(TorchFunctionMode):
    """The one-element tensors whose truth transformers asked for, in order, and the answers that it got."""

    def __init__(self, given: Sequence[bool]) -> None:
        self.conditions: list[Tensor] = []
        self.answers: list[bool] = []
        self._given = iter(given)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is not Tensor.__bool__:
            return func(*args, **kwargs or {})
        given = next(self._given, None)
        self.conditions.append(args[0])
        self.answers.append(bool(args[0]) if given is None else given)
        return self.answers[-1]

    def were_right(self) -> bool:
        """Whether the answers hold for the last replay, which computed the conditions. Waits for it."""
        return list(map(bool, self.conditions)) == self.answers


@contextlib.contextmanager
def mask_reads(given: Sequence[bool] = ()) -> Iterator[MaskReads]:
    """Notes the reads of the calls within. The first ones get the answers `given`, and wait for no GPU."""
    reads = MaskReads(given)
    with _set(_reads, reads), eager_masks():
        yield reads


@contextlib.contextmanager
def eager_masks() -> Iterator[None]:
    """Within this, transformers chooses masks outside any compiled graph, as though nothing traced it."""
    if _MODULE not in sys.modules:
        yield
        return
    with _patching:
        functions, replacements = vars(sys.modules[_MODULE]), _replacements()
        before = {name: functions[name] for name in replacements}
        functions.update(replacements)
        try:
            yield
        finally:
            functions.update(before)


@functools.cache
def _replacements() -> dict[str, Callable[..., Any]]:
    """The same objects each time, or torch would compile again."""
    functions = dict(vars(sys.modules[_MODULE]))

    def is_tracing(tensor: Any = None) -> bool:
        return torch.compiler.is_compiling() or (not _choosing.get() and functions["is_tracing"](tensor))

    return {name: _eagerly(functions[name]) for name in _CHOICES} | {"is_tracing": is_tracing}


def _eagerly(choose: Callable[..., Any]) -> Callable[..., Any]:
    def choose_eagerly(*args: Any, **kwargs: Any) -> Any:
        with _set(_choosing, True), _reads.get() or contextlib.nullcontext():
            return choose(*args, **kwargs)

    uncompiled: Callable[..., Any] = torch.compiler.disable(choose_eagerly)
    return uncompiled


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
