"""Replays a model's calls from CUDA graphs, which spares the host their launches."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qplug.errors import UsageError, one_line
from qplug.graphs.effects import Attributes, NotReplayableError, Outcome
from qplug.graphs.model_state import ModelState
from qplug.graphs.own_tensors import OwnTensors, Undo
from qplug.measure.attention_masks import MaskReads, mask_reads
from qplug.measure.capture import CaptureError, on_side_stream, record

_CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outcome: Outcome
    state: ModelState
    masks: MaskReads
    updated: list[Tensor]


class GraphedForward:
    """Stands in a model's `forward`."""

    def __init__(self, model: nn.Module, eager: Callable[..., Any], max_graphs: int) -> None:
        self.model, self.eager, self.max_graphs = model, eager, max_graphs
        # By the arguments' description and the masks that were chosen. The least recently used comes first.
        self.captures: dict[tuple[Hashable, tuple[bool, ...]], _Capture] = {}
        # By the arguments' description, why a call runs eagerly.
        self.refusals: dict[Hashable, str] = {}
        self.stream: torch.cuda.Stream | None = None
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphedForward, (self.model, self.eager, self.max_graphs)

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        """Libraries read a model's signature to learn which arguments to pass."""
        return inspect.signature(self.eager)

    def apply_to_model(self, *args: Any, **kwargs: Any) -> Any:
        """Serves `.to()` and its like. The graphs would keep the old tensors on the GPU."""
        self.captures.clear()
        return type(self.model)._apply(self.model, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        held = next(itertools.chain(self.model.parameters(), self.model.buffers()), None)
        if held is None or not held.is_cuda:
            self.captures.clear()
            warnings.warn("qplug.graphed runs this model eagerly, as it is not on a CUDA GPU", stacklevel=1)
            return self.eager(*args, **kwargs)
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            return self.eager(*args, **kwargs)
        arguments = self._with_timestep_tensor(args, kwargs)
        leaves, structure = pytree.tree_flatten(arguments)
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = (structure, autocast, *map(_describe, leaves))
        with self.lock:
            try:
                if (reason := self.refusals.get(key)) is None:
                    with torch.cuda.device(held.device), torch.inference_mode(False), torch.no_grad():
                        return self._replayed(key, arguments, leaves, structure)
            except NotReplayableError as error:
                reason = str(error)
        warnings.warn(f"qplug.graphed runs this call eagerly, as {reason}", stacklevel=1)
        with torch.no_grad():
            return self.eager(*args, **kwargs)

    def _replayed(self, key: Hashable, arguments: Any, leaves: list[Any], structure: pytree.TreeSpec) -> Any:
        self._follow_last_call()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        # Whether a batch is padded shows only in a replay, so the graph used last is tried first.
        for place in [place for place in reversed(self.captures) if place[0] == key]:
            _require_apart(self.captures[place].outcome, arguments)
            capture = self.captures.pop(place)
            if not capture.state.same_memory():
                continue
            for static, leaf in zip(capture.inputs, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static.copy_(leaf)
            undo = Undo(capture.updated, generator)
            capture.graph.replay()
            # For a UNet this check takes a millisecond, so it runs while the GPU is at work.
            if capture.state.holds() and capture.state.experts.holds():
                self.captures[place] = capture
                if capture.masks.were_right():
                    return capture.outcome.deliver(arguments)
            undo()
        before, attributes = OwnTensors(self.model, generator), Attributes(self.model)
        try:
            return self._capture(key, arguments, leaves, structure, before)
        except (NotReplayableError, CaptureError):
            # The call is made again on the model itself, here or by the caller.
            attributes.restore()
            before.restore()
            raise

    def _with_timestep_tensor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """A denoiser would copy a plain number to the GPU itself, which no graph can record."""
        positional = dict(enumerate(args))
        position = next((i for i, name in enumerate(self.__signature__.parameters) if name == "timestep"), -1)
        tables: list[tuple[dict[Any, Any], int | str]] = [(positional, position), (kwargs, "timestep")]
        for table, place in tables:
            if type(table.get(place)) in (int, float):
                table[place] = torch.tensor(table[place], device="cpu")
        return tuple(positional.values()), kwargs

    def _follow_last_call(self) -> None:
        """The graphs share their memory, so a call on another stream must wait for the one before it."""
        stream = torch.cuda.current_stream()
        if self.stream is not None and self.stream != stream:
            stream.wait_stream(self.stream)
        self.stream = stream

    def _capture(
        self, key: Hashable, arguments: Any, leaves: list[Any], structure: pytree.TreeSpec, before: OwnTensors
    ) -> Any:
        """Give the output of an eager call, and record the next. A replay too would update buffers twice."""
        inputs = [leaf.to("cuda", copy=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def call() -> Outcome:
            return Outcome.of(self.eager, pytree.tree_unflatten(inputs, structure))

        if len(self.captures) == self.max_graphs:
            del self.captures[next(iter(self.captures))]
        pool = next((capture.graph.pool() for capture in self.captures.values()), None)
        # Weights that autocast has cached are freed when its block ends, long before the graph is.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with on_side_stream(), uncached:
            # Kernels are compiled and workspaces set up on the first call, which must not be recorded.
            with mask_reads() as eager:
                first = call().with_unseen_writes(arguments)
            _require_apart(first, arguments)
            attributes = Attributes(self.model)
            try:
                with mask_reads(eager.answers) as masks:
                    graph, outcome = record([call], pool)
            except Exception as error:
                raise CaptureError(
                    f"this call cannot be captured in a CUDA graph, so make it on the model itself: "
                    f"{one_line(error)}"
                ) from error
            finally:
                changed = attributes.restore()
        if changed is None:
            outcome = replace(outcome, written=sorted({*first.written, *outcome.written}))
            capture = _Capture(graph, inputs, outcome, ModelState(self.model), masks, before.updated())
            self.captures[key, tuple(masks.answers)] = capture
        else:
            self.refusals[key] = f"the model sets its attribute {changed!r}, which a replay would not"
        output = first.deliver(arguments)
        # The side stream may use the eager call's memory again as soon as it is freed.
        torch.cuda.current_stream().synchronize()
        return output


def _require_apart(outcome: Outcome, arguments: Any) -> None:
    if not outcome.suits(arguments):
        raise NotReplayableError("it writes into an input that shares its memory with another")


def _describe(leaf: Any) -> tuple[object, ...]:
    """Give what must be the same about an argument for a graph to be replayed."""
    if isinstance(leaf, Tensor):
        if leaf.requires_grad and torch.is_grad_enabled():
            raise UsageError("a graphed model gives no gradients; detach its inputs, or use the model itself")
        return leaf.shape, leaf.stride(), leaf.dtype
    if not isinstance(leaf, _CONSTANT_TYPES):
        raise UsageError(
            f"a graphed model takes tensors, numbers and strings, but not a {type(leaf).__name__}; "
            "make this call on the model itself"
        )
    return type(leaf), leaf
