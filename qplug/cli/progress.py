"""Progress on standard error: bars on a terminal, and elsewhere one line for each finished row."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

from qplug.errors import printable
from qplug.results import Result
from qplug.workers.events import Stage
from qplug.workers.interface import Progress


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _print_ends
        return

    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[stage]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        # Drawing takes processor time from the timings, and so is done rarely.
        refresh_per_second=2,
    )
    tasks: dict[str, progress.TaskID] = {}
    lock, pace = threading.Lock(), Pace()

    def show(name: str, event: Stage | Result) -> None:
        with lock:
            if name not in tasks:
                tasks[name] = bars.add_task(printable(name), total=None, stage="")
        if isinstance(event, Result):
            bars.update(tasks[name], total=1, completed=1, stage=event.status)
            return
        # A row that has come through one stage is not finished, and rich offers no way back to a pulsing bar.
        task = bars.tasks[tasks[name]]
        task.total, task.finished_time = event.total, None
        count = f" {event.done}/{event.total}" if event.total else ""
        bars.update(
            task.id, completed=event.done, stage=printable(event.text) + count + pace.time_left(name, event)
        )

    with bars:
        yield show


class Pace:
    """Goes by all of a stage so far. rich goes by the last half minute, and a block can take an hour."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[Stage, float]] = {}

    def time_left(self, name: str, stage: Stage) -> str:
        """Give the words that follow a row's count, or none while nothing can be said."""
        now = time.monotonic()
        first, began = self._starts.get(name, (stage, now))
        if (first.text, first.total) != (stage.text, stage.total) or stage.done < first.done:
            first, began = stage, now
        self._starts[name] = first, began
        if not stage.total or stage.done == first.done:
            return ""
        seconds = (now - began) * (stage.total - stage.done) / (stage.done - first.done)
        return f", {timedelta(seconds=round(seconds))} left"


def _print_ends(name: str, event: Stage | Result) -> None:
    if isinstance(event, Result):
        say(f"{name}: {event.status}")


def say(line: str) -> None:
    """In one write, so that lines from several threads stay whole."""
    print(f"{printable(line)}\n", end="", file=sys.stderr, flush=True)
