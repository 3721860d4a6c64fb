"""Gives each task to the next pool that is free: the one interface for a process, devices and a cluster."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from qplug.errors import UsageError
from qplug.workers.events import Failure
from qplug.workers.interface import Pool, PoolLost

Answer = TypeVar("Answer")


@dataclass(frozen=True, eq=False)
class Task:
    """`work` has a pool to itself. `give_up` hears why none could finish it, and of the last that tried.

    cards: the kinds of device that may take it, or `None` for any.
    """

    name: str
    work: Callable[[Pool], None]
    give_up: Callable[[str, Pool], None]
    cards: Collection[str] | None = None


class Dispatcher:
    """The pools of one command. With several, tasks and their listeners run in threads.

    warn: hears of each pool that is left out or lost.
    each_device: whether `shares` wants every row on each kind of device.
    remote: whether the pools are on other machines, whose files and plugins may differ from this one's.
        Otherwise the user has named each of them, and a fault in any is a wrong call.
    """

    def __init__(
        self,
        pools: Sequence[Pool],
        warn: Callable[[str], None],
        *,
        each_device: bool = False,
        remote: bool = False,
    ) -> None:
        self.pools = list(pools)
        self.warn = warn
        self.each_device = each_device
        self.remote = remote
        self._lost: dict[Pool, str] = {}

    def by_card(self) -> dict[str, Pool]:
        """The first pool of each kind."""
        first: dict[str, Pool] = {}
        for pool in self.pools:
            first.setdefault(pool.card, pool)
        return first

    def shares(self, cards: Iterable[str]) -> list[tuple[str, ...]]:
        """For each time that a row is to run, the cards that may take it."""
        return [(card,) for card in cards] if self.each_device else [tuple(cards)]

    def vet(self, check: Callable[[Pool], Answer]) -> dict[Pool, Answer]:
        """What `check` gives for each pool. Those for which it raises `UsageError` are left out."""
        answers, faults = {}, {}
        with self._threads() as start:
            for pool, future in [(pool, start(check, pool)) for pool in self.pools]:
                try:
                    answers[pool] = future.result()
                except (UsageError, PoolLost) as error:
                    faults[pool] = str(error)
        self.leave_out(faults)
        return answers

    def leave_out(self, faults: Mapping[Pool, str]) -> None:
        """Name these pools, each with its fault. Raises `UsageError` if they cannot be spared."""
        names: dict[str, list[str]] = {}
        for pool, fault in faults.items():
            names.setdefault(fault, []).append(pool.name)
        lines = [f"{', '.join(pools)}: {fault}" for fault, pools in names.items()]
        if faults and (len(faults) == len(self.pools) or not self.remote):
            raise UsageError("; ".join(lines))
        self.pools = [pool for pool in self.pools if pool not in faults]
        for line in lines:
            self.warn(f"left out {line}")

    def ask(self, job: object, fault: Callable[[Any], str | None] = lambda answer: None) -> object:
        """A quick job's answer. Machines that fail at it, or have a `fault`, are left out unless all do."""
        if not self.remote:
            return self.pools[0].ask(job)
        answers = self.vet(lambda pool: pool.ask(job))
        faults = {
            pool: reason
            for pool, answer in answers.items()
            if (reason := answer.reason if isinstance(answer, Failure) else fault(answer))
        }
        if len(faults) < len(answers):
            self.leave_out(faults)
        return answers[self.pools[0]]

    def expect(self, preparations: Callable[[Pool], Mapping[str, object]]) -> None:
        """A lone pool gets all the rows, and so can prepare for them ahead."""
        if len(self.pools) == 1:
            self.pools[0].expect(preparations(self.pools[0]))

    def spread(self, tasks: Iterable[Task]) -> None:
        """Start the tasks in order, and wait for all. One whose pool is lost runs once more elsewhere."""
        waiting = list(tasks)
        running: dict[Future[None], tuple[Task, Pool]] = {}
        first_loss: dict[Task, Pool] = {}
        with self._threads() as start:
            while waiting or running:
                for task in list(waiting):
                    fitting = [pool for pool in self.pools if task.cards is None or pool.card in task.cards]
                    taken = {*self._lost, *(pool for _, pool in running.values())}
                    if all(pool in self._lost for pool in fitting):
                        waiting.remove(task)
                        last = first_loss.get(task, fitting[0])
                        task.give_up(f"{self._lost[last]}, and no other worker could take this", last)
                    elif pool := next((pool for pool in fitting if pool not in taken), None):
                        waiting.remove(task)
                        if task in first_loss:
                            self.warn(f"{self._lost[first_loss[task]]}, so {task.name} went to {pool.name}")
                        running[start(task.work, pool)] = task, pool
                for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                    task, pool = running.pop(future)
                    try:
                        future.result()
                    except PoolLost as loss:
                        self._lost[pool] = str(loss)
                        if task in first_loss:
                            task.give_up(f"{self._lost[first_loss[task]]}, and then {loss}", pool)
                        else:
                            first_loss[task] = pool
                            waiting.insert(0, task)

    @contextlib.contextmanager
    def _threads(self) -> Iterator[Callable[[Callable[[Pool], Answer], Pool], Future[Answer]]]:
        """Starts work on a pool. An error or Ctrl-C cancels all of it."""
        if len(self.pools) == 1:
            yield _in_this_thread
            return
        with ThreadPoolExecutor(len(self.pools)) as threads:
            try:
                yield threads.submit
            except BaseException:
                for pool in self.pools:
                    pool.cancel()
                raise


def _in_this_thread(work: Callable[[Pool], Answer], pool: Pool) -> Future[Answer]:
    future: Future[Answer] = Future()
    try:
        future.set_result(work(pool))
    except Exception as error:
        future.set_exception(error)
    return future
