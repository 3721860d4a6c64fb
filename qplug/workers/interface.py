"""Defines what the commands know of a place that runs jobs: one device, of this machine or of another."""

from __future__ import annotations

import abc
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from qplug.errors import QplugError
from qplug.results import Result
from qplug.workers.events import Failure, Send, Stage

# Hears, under a row's name, of each stage of its work and of its end.
Progress = Callable[[str, Stage | Result], None]
# Gives the files in a folder, or beside a file, that must go with it, each with whether it will be read.
Companions = Callable[[Path], Iterable[tuple[Path, bool]]]


class PoolLost(QplugError):
    """The pool can do no more jobs. That says nothing about the job that it was doing."""


class Slugs:
    """Gives each row's name as a file name, distinct from the others' even where case is ignored."""

    def __init__(self) -> None:
        self._slugs: dict[str, str] = {}
        self._lock = threading.Lock()

    def __call__(self, name: str) -> str:
        with self._lock:
            if name not in self._slugs:
                stem = re.sub(r"[^A-Za-z0-9=+.-]+", "_", name)[:100].strip(".") or "_"
                taken = {slug.lower() for slug in self._slugs.values()}
                self._slugs[name] = f"{stem}-{len(taken)}" if stem.lower() in taken else stem
            return self._slugs[name]


class Pool(abc.ABC):
    """Runs one job at a time, each in a fresh process.

    name: what messages call it.
    device: the device that its jobs must use, or `None` if each job chooses.
    environment: its machine and software. Empty for the only pool of a command, whose jobs report them.
    out: the folder on this machine that gets its logs, and what its jobs write in `products`.
    scratch: a folder that its jobs share, on their machine.
    """

    scratch: Path

    def __init__(self, name: str, device: str | None, out: Path | None, progress: Progress) -> None:
        self.name = name
        self.device = device
        self.environment: Mapping[str, Any] = {}
        self.out = out
        self.progress = progress
        self.slug = Slugs()
        self._cancelled = threading.Event()

    @property
    def card(self) -> str:
        """This names the kind of device. Timings can be compared only within one."""
        return str(self.environment.get("device", ""))

    @property
    def products(self) -> Path | None:
        """This is `out`, as its jobs know it."""
        return self.out

    def cancel(self) -> None:
        """Make the running job, and every later one, raise `PoolLost`. Any thread may call this."""
        self._cancelled.set()

    def _check_alive(self) -> None:
        if self._cancelled.is_set():
            raise PoolLost(f"{self.name} was stopped")

    def _showing_stages(self, name: str, listen: Send) -> Send:
        """Make a listener that shows stages as the row's progress, and passes other events to `listen`."""
        return lambda event: self.progress(name, event) if isinstance(event, Stage) else listen(event)

    def carry(self, path: str, companions: Companions | None = None) -> str:
        """Return where its jobs find a file or folder of this machine. Only `companions` go with it."""
        return path

    def locate(self, path: str) -> str:
        """Find what is too large for `carry` to send. Raises `UsageError` if its machine lacks the path."""
        return path

    @abc.abstractmethod
    def fetch(self, source: Path, destination: Path) -> None:
        """Copy a folder that its jobs wrote to one on this machine."""

    @abc.abstractmethod
    def ask(self, job: object) -> object:
        """Return a quick job's last event, or its `Failure`. Such jobs share a worker while it lives."""

    @abc.abstractmethod
    def rewrite(self, file: Path, job_for: Callable[[str], object]) -> Failure | None:
        """Have the worker of `ask` rewrite a file of this machine, with the whole device and timeout.

        `job_for` gets the path at which that worker finds the file, which may be of any size.
        """

    @abc.abstractmethod
    def expect(self, preparations: Mapping[str, object]) -> None:
        """Name the rows to come, in order, each with a job that does its slow imports."""

    @abc.abstractmethod
    def run(self, name: str, job: object, listen: Send) -> Failure | None:
        """Do a job in a worker of its own, while the pool's other workers sleep."""
