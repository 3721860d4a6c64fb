import threading

import pytest

from qplug.errors import UsageError
from qplug.workers.dispatcher import Dispatcher, Task
from qplug.workers.events import Failure
from qplug.workers.interface import PoolLost
from qplug.workers.pool import WorkerPool

PATIENCE_S = 60


def dispatcher(**cards):
    """Its pools are never opened, and `warnings` collects what it says."""
    pools = [WorkerPool("", 1, None, lambda name, event: None, name) for name in cards]
    for pool in pools:
        pool.environment = {"device": cards[pool.name]}
    warnings = []
    return Dispatcher(pools, warnings.append, remote=True), warnings


def refuse(reason, pool):
    pytest.fail(reason)


def test_tasks_run_side_by_side_but_never_two_in_one_pool():
    workers, _ = dispatcher(a="x", b="x", c="x")
    all_three = threading.Barrier(3, timeout=PATIENCE_S)
    locks, ran = {pool: threading.Lock() for pool in workers.pools}, []

    def work(pool):
        assert locks[pool].acquire(blocking=False)
        all_three.wait()
        ran.append(pool.name)
        locks[pool].release()

    workers.spread(Task(str(index), work, refuse) for index in range(9))
    assert sorted(ran) == list("aaabbbccc")


def test_a_task_that_waits_for_its_card_holds_up_no_other():
    workers, _ = dispatcher(a="x", b="y")
    last_ran, ran = threading.Event(), []

    def first(pool):
        assert last_ran.wait(PATIENCE_S)

    def last(pool):
        ran.append(("last", pool.name))
        last_ran.set()

    second = Task("second", lambda pool: ran.append(("second", pool.name)), refuse, ["x"])
    workers.spread([Task("first", first, refuse, ["x"]), second, Task("last", last, refuse)])
    assert ran == [("last", "b"), ("second", "a")]


def test_a_task_that_loses_two_pools_fails_and_spares_the_third():
    workers, warnings = dispatcher(a="x", b="x", c="x")
    reasons, ran = [], []

    def fatal(pool):
        raise PoolLost(f"{pool.name} was lost")

    workers.spread([Task("fatal", fatal, lambda reason, pool: reasons.append(reason))])
    workers.spread([Task("later", lambda pool: ran.append(pool.name), refuse)])
    assert warnings == ["a was lost, so fatal went to b"]
    assert (reasons, ran) == (["a was lost, and then b was lost"], ["c"])


def test_a_wrong_call_cancels_the_other_pools():
    workers, _ = dispatcher(a="x", b="x")
    cancelled = []

    def wrong(pool):
        raise UsageError("wrong")

    waits = Task("waits", lambda pool: cancelled.append(pool._cancelled.wait(PATIENCE_S)), refuse)
    with pytest.raises(UsageError, match="wrong"):
        workers.spread([waits, Task("wrong", wrong, refuse)])
    assert cancelled == [True]


def test_a_machine_is_left_out_only_for_a_fault_that_another_lacks():
    workers, warnings = dispatcher(a="x", b="x", c="x")
    for pool in workers.pools:
        pool.ask = lambda job, name=pool.name: Failure("no") if name in job else name
    assert workers.ask("abc") == Failure("no")
    assert warnings == []
    assert workers.ask("ab") == "c"
    assert (warnings, [pool.name for pool in workers.pools]) == (["left out a, b: no"], ["c"])
