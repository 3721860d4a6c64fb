"""Lets a running job have its files worked on by the command's other pools.

The job, which is on the command's machine, writes a file and sends an `Errand`. A helping pool's job rewrites
the file, and the command then renames it. If that fails, the command removes the file.
"""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from qplug.errors import one_line
from qplug.workers.events import Send
from qplug.workers.interface import Pool

_POLL_S = 0.005
_ANSWERED = ".answered"


@dataclass(frozen=True)
class Errand:
    file: str


def await_answer(file: Path, send: Send, is_wanted: Callable[[], bool]) -> Path | None:
    """In the job: hand over a file, and give it as it was rewritten. `None` means that a helper is lost."""
    send(Errand(str(file)))
    while file.exists() and is_wanted():
        time.sleep(_POLL_S)
    return answer if (answer := file.with_suffix(_ANSWERED)).exists() else None


@contextlib.contextmanager
def running_errands(
    pools: Sequence[Pool], job_for: Callable[[Pool, str], object], warn: Callable[[str], None]
) -> Iterator[Callable[[Errand], None]]:
    """In the command: give a function that queues an errand for the next free pool.

    A pool that fails at one gets no more, and `warn` hears why. The pools take no jobs afterwards.
    """
    free: queue.SimpleQueue[Pool | None] = queue.SimpleQueue()
    lost: list[Pool] = []
    is_over = False

    def fault_of(pool: Pool, file: Path) -> str | None:
        try:
            if failure := pool.rewrite(file, lambda there: job_for(pool, there)):
                return failure.reason
            file.rename(file.with_suffix(_ANSWERED))
        # Whatever it is, the job must not wait for ever.
        except Exception as error:
            return one_line(error)
        return None

    def run(file: Path) -> None:
        if (pool := free.get()) is None or (fault := fault_of(pool, file)) is None:
            free.put(pool)
        else:
            if not is_over:
                warn(f"went on without {pool.name}: {fault}")
            lost.append(pool)
            if len(lost) == len(pools):
                free.put(None)
        file.unlink(missing_ok=True)

    def start(errand: Errand) -> None:
        threads.submit(run, Path(errand.file))

    for pool in pools:
        free.put(pool)
    with ThreadPoolExecutor(len(pools) or 1) as threads:
        try:
            yield start
        finally:
            is_over = True
            for pool in pools:
                pool.cancel()
