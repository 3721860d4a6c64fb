import itertools
import random
import statistics
import types

import pytest
import torch

from qplug.measure import clocks
from qplug.measure.capture import CaptureError
from qplug.measure.clocks import Effort, refuse_slow_replays, time_eager
from qplug.measure.statistics import median_interval, median_metric, ratios

CPU = torch.device("cpu")


@pytest.fixture
def machine(monkeypatch):
    """A simulated machine, whose time passes only when a call says so."""
    state = types.SimpleNamespace(now=0.0, busy=0.0, preemptions=0)

    def work(milliseconds, interrupted_for=0):
        state.now += (milliseconds + interrupted_for) / 1e3
        state.busy += milliseconds / 1e3
        state.preemptions += bool(interrupted_for)

    time = types.SimpleNamespace(perf_counter=lambda: state.now, thread_time=lambda: state.busy)
    monkeypatch.setattr(clocks, "time", time)
    monkeypatch.setattr(clocks, "_pause", lambda: None)
    monkeypatch.setattr(clocks, "_preemptions", lambda: state.preemptions)
    state.work = work
    return state


# The ranks of the 95% interval for a median, from the binomial distribution.
@pytest.mark.parametrize(
    ("count", "ranks"), [(3, (1, 3)), (6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]
)
def test_interval_ranks(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


def test_the_interval_covers_the_median_of_a_long_tail():
    draw = random.Random(0)
    intervals = [median_interval([draw.lognormvariate(0, 2) for _ in range(25)]) for _ in range(2000)]
    assert 0.94 < statistics.mean(low <= 1 <= high for low, high in intervals) < 0.975


def test_one_sample_has_no_interval():
    metric = median_metric("latency_ms", [2.0], "ms")
    assert (metric.value, metric.low, metric.high) == (2.0, None, None)


def test_a_machine_that_slows_down_does_not_move_the_ratio(machine):
    calls = [lambda cost=cost: machine.work(cost * (1 + machine.now)) for cost in (5, 10)]
    fast, slow = time_eager(calls, CPU, Effort(50, 0))
    assert len(fast) == len(slow) == 50
    assert fast[-1] > 1.5 * fast[0]
    assert statistics.median(ratios(slow, fast)) == pytest.approx(2, rel=0.01)


def test_interrupted_samples_are_taken_again(machine):
    draw = random.Random(0)
    calls = [lambda: machine.work(2, interrupted_for=16 * (draw.random() < 0.6))]
    (samples,) = time_eager(calls, CPU, Effort(30, 0))
    assert statistics.median(samples) == pytest.approx(2)


def test_rounds_go_on_while_there_is_noise_and_time(machine):
    draw = random.Random(0)
    effort = Effort(None, seconds=1)
    assert len(time_eager([lambda: machine.work(10)], CPU, effort)[0]) == 10
    assert len(time_eager([lambda: machine.work(5000)], CPU, effort)[0]) == 6
    assert 60 < len(time_eager([lambda: machine.work(draw.uniform(5, 20))], CPU, effort)[0]) < 100


def test_a_vague_speed_up_gets_more_rounds_than_a_clear_one(machine):
    def rounds(spread):
        draw = random.Random(0)
        calls = [lambda: machine.work(100 * draw.uniform(1, spread)), lambda: machine.work(150)]
        return len(time_eager(calls, CPU, Effort(None, seconds=1))[0])

    assert rounds(1.1) == 6 and rounds(3) >= 12


def test_short_calls_are_timed_in_batches_of_the_same_size(machine):
    made = []
    calls = [lambda cost=cost: (made.append(cost), machine.work(cost)) for cost in (0.01, 0.05)]
    fast, slow = time_eager(calls, CPU, Effort(3, 0))
    assert made.count(0.01) == made.count(0.05) > 300
    assert (fast[0], slow[0]) == pytest.approx((0.01, 0.05))


def test_each_contender_follows_the_other_and_goes_first_as_often(machine):
    made = []

    def call(name):
        made.append(name)
        machine.work(len(made))

    # Each call takes longer than the one before it, so a round's samples tell its order.
    first, second = time_eager([lambda: call("a"), lambda: call("b")], CPU, Effort(40, 0))
    assert sum(a < b for a, b in zip(first, second, strict=True)) == 20
    assert all(a != b for a, b in itertools.pairwise(made[-80:]))


def test_equal_contenders_are_seldom_told_apart_on_a_loaded_machine(machine, monkeypatch):
    """Samples scatter by 6%, a round's first is 1% slower, and each copy is off by 0.6% for its whole run."""
    draw, enough, penalties = random.Random(0), clocks._enough, []

    def start_round(*state):
        penalties[:] = [1.01]
        return enough(*state)

    def copy_of_the_model():
        cost = 2 * draw.lognormvariate(0, 0.006)
        return lambda: machine.work(cost * draw.lognormvariate(0, 0.06) * (penalties or [1]).pop())

    def misses():
        ours, theirs = time_eager([copy_of_the_model(), copy_of_the_model()], CPU, Effort(None, 5))
        speedup = median_metric("speedup", ratios(theirs, ours), "x")
        return not speedup.low <= 1 <= speedup.high

    monkeypatch.setattr(clocks, "_enough", start_round)
    assert statistics.mean(misses() for _ in range(400)) < 0.05


def test_only_a_ratio_gets_a_margin():
    time, ratio = (median_metric("figure", [2.0] * 6, unit) for unit in ("ms", "x"))
    assert (time.low, time.high) == (2, 2)
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((1.98, 2, 2.02), abs=1e-3)


def test_a_replay_well_above_the_eager_time_is_refused_for_either_contender():
    eager = [[10.0, 10.0, 90.0], [19.0] * 3]
    refuse_slow_replays([[12.0] * 3, [19.0, 19.0, 90.0]], eager)
    with pytest.raises(CaptureError, match="replay took 13 ms and the eager call 10 ms"):
        refuse_slow_replays([[13.0] * 3, [19.0] * 3], eager)
    with pytest.raises(CaptureError, match="replay took 53 ms and the eager call 19 ms"):
        refuse_slow_replays([[9.0] * 3, [53.0] * 3], eager)
