"""Captures calls in a CUDA graph. For timing, it also proves that replaying the graph does their work."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qplug.errors import QplugError, one_line
from qplug.measure.attention_masks import mask_reads
from qplug.measure.outputs import output_metrics, tensors_in

Call = Callable[[], Any]

# A replay may differ from an eager call by this much, or by a few times what two eager calls differ by.
_REPLAY_ERROR = 0.02
_REPLAY_NOISE_FACTOR = 3

# torch's allocators keep a pointer to a graph whose capture broke off, so such a graph must never be freed.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


class CaptureError(QplugError):
    """The calls cannot be replayed from a CUDA graph."""


@dataclass(frozen=True)
class Graph:
    graph: torch.cuda.CUDAGraph
    calls: int

    def time_ms(self, calls: int) -> float:
        """Device time for each call, over the replays that make about that many calls."""
        replays = max(1, round(calls / self.calls))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This replay keeps the GPU busy while the timed ones are queued, so that it never waits for the host.
        self.graph.replay()
        start.record()
        for _ in range(replays):
            self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / (replays * self.calls)


def capture(calls: Sequence[Call], turns: int) -> Graph:
    """A graph on the current device that makes all of `calls`, `turns` times over."""
    stream = side_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            # Libraries set up their workspaces on a stream's first call, which must not be recorded.
            with mask_reads() as eager:
                for call in calls:
                    expected = call()
            noise = _error(calls[-1](), expected)
            with mask_reads(eager.answers * turns):
                graph, output = record([*calls] * turns)
            _check_replay(graph, output, expected, noise)
        torch.cuda.synchronize()
    except Exception as error:
        raise CaptureError(f"CUDA graph capture failed: {one_line(error)}") from error
    return Graph(graph, len(calls) * turns)


def capture_step(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Run a function once and record it, and give one that replays it into the same output."""
    with on_side_stream():
        # Kernels are compiled and workspaces set up on the first call, which must not be recorded.
        step()
        try:
            graph, recorded = record([step])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"a step cannot be captured in a CUDA graph: {one_line(error)}") from error
    output: torch.Tensor = recorded

    def replay() -> torch.Tensor:
        graph.replay()
        return output

    return replay


@functools.cache
def side_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """A capture cannot be on the default stream. The GPU is idle on entering and on leaving."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(side_stream(torch.cuda.current_device())):
            yield
    finally:
        torch.cuda.synchronize()


def record(calls: Sequence[Call], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph and the last call's output, which lives in the memory `pool`, or in one of its own."""
    torch.cuda.synchronize()
    # During a capture the allocator cannot give cached memory back to make room.
    torch.cuda.empty_cache()
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    with _guarded():
        graph.capture_begin(pool=pool)
        try:
            for call in calls[:-1]:
                call()
            return graph, calls[-1]()
        finally:
            _end_capture(graph, pool)


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """Turns a wait for the GPU into a Python error before it reaches the driver and spoils the capture."""
    mode, collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        # A collection could free an older graph, which is illegal during a capture.
        gc.disable()
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            if collecting:
                gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """If the driver has voided the capture, torch still believes in it: put that right, then raise."""
    try:
        graph.capture_end()
    except RuntimeError as error:
        _broken_graphs.append(graph)
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        # Only the end of a capture takes the random number generator out of its capturing state.
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        empty.capture_end()
        # The fault that voided the capture says more than the failure to end it.
        raise error.__context__ or error from None


def _check_replay(graph: torch.cuda.CUDAGraph, output: Any, expected: Any, noise: float) -> None:
    """Work launched on another stream is missing from the graph, whose time would then flatter it."""
    # Such work ran once during the capture, and must not land after the outputs are wiped.
    torch.cuda.synchronize()
    for written, eager in zip(tensors_in(output), tensors_in(expected), strict=True):
        # A tensor that both calls return is an input or a weight passed through, and must stay as it is.
        is_fresh = written.untyped_storage().data_ptr() != eager.untyped_storage().data_ptr()
        if is_fresh and written.is_floating_point():
            written.fill_(torch.nan)
    graph.replay()
    if _error(output, expected) > max(_REPLAY_ERROR, _REPLAY_NOISE_FACTOR * noise):
        raise QplugError("a replay does not give the eager call's output")


def _error(output: Any, reference: Any) -> float:
    # The usual case, and far quicker to tell on a large output.
    if all(map(torch.equal, tensors_in(output), tensors_in(reference))):
        return 0.0
    values = {metric.name: metric.value for metric in output_metrics(output, reference)}
    return values.get("rel_error", torch.inf if values.get("nonfinite") else 0.0)
