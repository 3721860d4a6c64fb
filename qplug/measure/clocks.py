"""The clocks. Each takes its contenders in turn, so that drift and noise reach all of them alike.

Each returns a list of samples for each contender, in milliseconds for one call.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from qplug.measure.capture import Call, capture
from qplug.measure.statistics import MIN_SAMPLES, ratios, relative_width

Samples = list[list[float]]

# A sample is long enough to drown the cost of synchronizing, and short enough that most miss an interruption.
_SAMPLE_MS = 2.0
_LONGEST_SAMPLE_MS = 50.0
_WARM_UP_CALLS = 5
_MAX_CALLS_IN_GRAPH = 32
_SETTLED_ROUNDS = 10
_SETTLED_WIDTH = 0.03
_MAX_ROUNDS = 200


@dataclass(frozen=True)
class Effort:
    """Exactly `repeats` rounds, or else until the interval is narrow or `seconds` have passed."""

    repeats: int | None
    seconds: float


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def wall_ms(call: Call, device: torch.device, count: int = 1, *, wait: bool = True) -> float:
    """Wall time for each of `count` calls. Without `wait` the clock stops when the last one is queued."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    if wait:
        synchronize(device)
    return (time.perf_counter() - start) * 1e3 / count


def time_eager(calls: Sequence[Call], device: torch.device, effort: Effort) -> Samples:
    """What a plain PyTorch user waits for."""
    return _interleave([functools.partial(wall_ms, call, device) for call in calls], effort)


def time_host(calls: Sequence[Call], device: torch.device, effort: Effort) -> Samples:
    """What it costs the host to queue a call's work."""
    return _interleave([functools.partial(wall_ms, call, device, wait=False) for call in calls], effort)


def time_device(
    rotations: Sequence[Sequence[Call]], device: torch.device, effort: Effort, eager_ms: float
) -> Samples:
    """GPU time under CUDA graph replay. Raises `CaptureError` if a contender cannot be captured.

    A contender is one call, or the same call over several copies of its weights. `eager_ms` is about what
    one takes: short calls are repeated within the graph, so that its launch does not count.
    """
    wanted = min(math.ceil(_SAMPLE_MS / eager_ms), _MAX_CALLS_IN_GRAPH)
    with torch.cuda.device(device):
        graphs = [capture(rotation, math.ceil(wanted / len(rotation))) for rotation in rotations]
        return _interleave([graph.time_ms for graph in graphs], effort)


def _interleave(clocks: Sequence[Callable[[int], float]], effort: Effort) -> Samples:
    """A clock takes a number of calls and gives the time for each. All get the same number."""
    typical = [_warm_up(clock) for clock in clocks]
    count = math.ceil(min(_SAMPLE_MS / min(typical), _LONGEST_SAMPLE_MS / max(typical)))
    samples: Samples = [[] for _ in clocks]
    deadline = time.perf_counter() + effort.seconds
    # The order is fixed, so that each contender always finds the caches as the other left them.
    while not _enough(samples, effort.repeats, deadline):
        for clock, taken in zip(clocks, samples, strict=True):
            taken.append(clock(count))
    return samples


def _warm_up(clock: Callable[[int], float]) -> float:
    times = [clock(1)]
    while len(times) < _WARM_UP_CALLS and sum(times) < _LONGEST_SAMPLE_MS:
        times.append(clock(1))
    return min(times)


def _enough(samples: Samples, repeats: int | None, deadline: float) -> bool:
    rounds = len(samples[0])
    if repeats is not None:
        return rounds >= repeats
    if rounds < MIN_SAMPLES:
        return False
    if rounds >= _MAX_ROUNDS or time.perf_counter() >= deadline:
        return True
    watched = samples[0] if len(samples) == 1 else ratios(samples[0], samples[-1])
    return rounds >= _SETTLED_ROUNDS and relative_width(watched) <= _SETTLED_WIDTH
