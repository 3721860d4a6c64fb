"""The clocks. Each takes its contenders in turn, so that drift and noise reach all of them alike.

Each returns a list of samples for each contender, in milliseconds for one call.
"""

from __future__ import annotations

import functools
import math
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from qplug.measure.capture import Call, CaptureError, capture
from qplug.measure.metrics import NOISY_WIDTH
from qplug.measure.statistics import MIN_SAMPLES, ratios, relative_width

Samples = list[list[float]]

# On the CPU a sample is short, so that most escape interruption. On a GPU it must drown a synchronization.
_CPU_SAMPLE_MS = 1.0
_GPU_SAMPLE_MS = 3.0
_LONGEST_SAMPLE_MS = 50.0
_HOST_QUEUE_MS = 10.0
_MIN_HOST_CALLS = 3
_TIME_SLICE_S = 0.004
_ATTEMPTS = 4
_WARM_UP_CALLS = 5
_MAX_CALLS_IN_GRAPH = 32
_ROUNDS_PER_LOOK = 10
_SETTLED_WIDTH = 0.03
_MAX_ROUNDS = 200
# A ratio that would be called noisy earns this many times the effort.
_OVERTIME = 4
# A replay does an eager call's work without the host's, so only a sagging clock makes it a little slower.
_SLOWEST_REPLAY = 1.25

_pauses = random.Random(0)


@dataclass(frozen=True)
class Effort:
    """Asks for exactly `repeats` rounds, or else for rounds until the interval is narrow.

    They stop after `seconds` if two contenders can be told apart or are level, and else go on a while.
    """

    repeats: int | None
    seconds: float

    @classmethod
    def on(cls, device: torch.device, repeats: int | None) -> Effort:
        """A GPU is the quieter machine."""
        return cls(repeats, 5.0 if device.type == "cpu" else 1.5)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_eager(calls: Sequence[Call], device: torch.device, effort: Effort) -> Samples:
    """What a plain PyTorch user waits for."""
    return _interleave([functools.partial(_wall_ms, call, device) for call in calls], device, effort)


def time_host(calls: Sequence[Call], device: torch.device, effort: Effort) -> Samples:
    """What it costs the host to queue a call's work."""
    clocks = [functools.partial(_wall_ms, call, device, wait=False) for call in calls]
    # The GPU still has to do all that is queued, so its time, not the host's, bounds a sample.
    slowest_ms = max(_wall_ms(call, device, 1) for call in calls)
    most = max(_MIN_HOST_CALLS, int(_HOST_QUEUE_MS / slowest_ms))
    return _interleave(clocks, device, effort, most)


def time_device(
    rotations: Sequence[Sequence[Call]], device: torch.device, effort: Effort, eager_ms: float
) -> Samples:
    """GPU time under CUDA graph replay. Raises `CaptureError` if a contender cannot be captured.

    A contender is one call, or the same call over several copies of its weights. `eager_ms` is about what
    one takes: short calls are repeated within the graph, so that its launch does not count.
    """
    wanted = min(math.ceil(_GPU_SAMPLE_MS / eager_ms), _MAX_CALLS_IN_GRAPH)
    with torch.cuda.device(device):
        graphs = [capture(rotation, math.ceil(wanted / len(rotation))) for rotation in rotations]
        return _interleave([graph.time_ms for graph in graphs], device, effort)


def time_whole(clocks: Sequence[Callable[[], float]], device: torch.device, effort: Effort) -> Samples:
    """For work that reads its own clock, and of which one call is long enough for a sample."""
    return _interleave([functools.partial(_once, clock) for clock in clocks], device, effort, most=1)


def _once(clock: Callable[[], float], count: int) -> float:
    return clock()


def refuse_slow_replays(device_samples: Samples, eager_samples: Samples) -> None:
    """Raises `CaptureError` if any contender's device time is well above its eager time."""
    for samples in zip(device_samples, eager_samples, strict=True):
        device_ms, eager_ms = map(statistics.median, samples)
        if device_ms > _SLOWEST_REPLAY * eager_ms:
            raise CaptureError(
                f"a graph replay took {device_ms:.3g} ms and the eager call {eager_ms:.3g} ms: "
                "the model runs other kernels under capture, or the GPU was throttled or shared"
            )


def _wall_ms(call: Call, device: torch.device, count: int, *, wait: bool = True) -> float:
    """Wall time for each of `count` calls. Without `wait` the clock stops when the last one is queued."""
    for _ in range(_ATTEMPTS):
        synchronize(device)
        _pause()
        switches, busy, start = _preemptions(), time.thread_time(), time.perf_counter()
        for _ in range(count):
            call()
        if wait:
            synchronize(device)
        elapsed_ms = (time.perf_counter() - start) * 1e3
        # A sample that another program interrupted is taken again, unless it is too long to escape.
        is_long = time.thread_time() - busy > _TIME_SLICE_S or elapsed_ms > _LONGEST_SAMPLE_MS
        if is_long or _preemptions() == switches:
            break
    return elapsed_ms / count


def _pause() -> None:
    """Rounds in step with the scheduler's ticks would have the same contender interrupted each time."""
    end = time.perf_counter() + _pauses.uniform(0, _TIME_SLICE_S / 2)
    # Sleeping would let the caches and the processor's clock go cold.
    while time.perf_counter() < end:
        pass


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _interleave(
    clocks: Sequence[Callable[[int], float]], device: torch.device, effort: Effort, most: int = sys.maxsize
) -> Samples:
    """A clock takes a number of calls and gives the time for each. All get the same number, up to `most`."""
    count = min(most, _calls_per_sample([_warm_up(clock) for clock in clocks], device))
    if count > 1:
        # A single call also pays for the start and the end of a sample, and so looks slower than it is.
        count = min(most, max(count, _calls_per_sample([clock(count) for clock in clocks], device)))
    samples: Samples = [[] for _ in clocks]
    start = time.perf_counter()
    turns = list(zip(clocks, samples, strict=True))
    while not _enough(samples, effort, time.perf_counter() - start):
        # Under load, going first in a round costs about 1%, so the order is reversed now and then. One sample
        # is thrown away there, so that each contender still finds the caches as the other left them.
        if samples[0] and len(samples[0]) % _ROUNDS_PER_LOOK == 0:
            turns.reverse()
            turns[-1][0](count)
        for clock, taken in turns:
            taken.append(clock(count))
    return samples


def _warm_up(clock: Callable[[int], float]) -> float:
    times = [clock(1)]
    while len(times) < _WARM_UP_CALLS and sum(times) < _LONGEST_SAMPLE_MS:
        times.append(clock(1))
    return min(times)


def _calls_per_sample(call_ms: Sequence[float], device: torch.device) -> int:
    wanted_ms = _CPU_SAMPLE_MS if device.type == "cpu" else _GPU_SAMPLE_MS
    return math.ceil(min(wanted_ms / min(call_ms), _LONGEST_SAMPLE_MS / max(call_ms)))


def _enough(samples: Samples, effort: Effort, spent_s: float) -> bool:
    rounds = len(samples[0])
    if effort.repeats is not None:
        return rounds >= effort.repeats
    if rounds < MIN_SAMPLES:
        return False
    if rounds >= _MAX_ROUNDS:
        return True
    if spent_s >= effort.seconds:
        is_vague = len(samples) > 1 and relative_width(ratios(samples[0], samples[-1])) > NOISY_WIDTH
        # Slow calls use up the time in their first rounds, and get a few more all the same.
        return not is_vague or (spent_s >= _OVERTIME * effort.seconds and rounds >= 2 * MIN_SAMPLES)
    # Only before a sample that is thrown away, because this arithmetic leaves the caches cold.
    if rounds % _ROUNDS_PER_LOOK:
        return False
    watched = samples[0] if len(samples) == 1 else ratios(samples[0], samples[-1])
    return relative_width(watched) <= _SETTLED_WIDTH
