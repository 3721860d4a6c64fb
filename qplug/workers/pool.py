"""The worker processes of one command: started ahead in waves, run one at a time, and never left behind."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import psutil

from qplug.results import Result
from qplug.workers.events import Failure, Stage
from qplug.workers.process import PYTHON, Worker

# Hears, under a row's name, of each stage of its work and of its end.
Progress = Callable[[str, Stage | Result], None]

# An interpreter that has imported torch's CUDA build and diffusers holds about this much.
_IDLE_WORKER_BYTES = 1 << 30
# Imports say nothing about a variant, so they get a time of their own: --timeout, kept within these bounds.
_IMPORT_LIMITS_S = (90.0, 300.0)
_QUESTION_LIMITS_S = (20.0, 120.0)


class WorkerPool:
    """A context manager. `program` is the module that workers run, which calls `serve`.

    Logs go to `out`, or are thrown away with `scratch` if that is `None`.
    """

    def __init__(self, program: str, timeout: float, out: Path | None, progress: Progress) -> None:
        self._program = program
        self.progress = progress
        self._timeout = timeout
        self._out = out
        self._expected: dict[str, object] = {}
        self._prepared: dict[str, Worker] = {}
        self._answerer: Worker | None = None
        self._workers: list[Worker] = []
        self._slugs: dict[str, str] = {}
        self._logs: set[Path] = set()

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="qplug-"))
        self._reaper = subprocess.Popen(
            [*PYTHON, "qplug.workers.reaper", str(self.scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            for worker in list(self._workers):
                self._stop(worker, at_once=True)
        finally:
            self._reaper.communicate()

    def ask(self, job: object) -> object:
        """The last event, or the `Failure`, of a quick job. Such jobs share a worker as long as it lives."""
        if self._answerer is None or not self._answerer.ready:
            self._dismiss_answerer()
            self._answerer = self._spawn(self.scratch / "questions.log")
        answers: list[object] = []
        self._answerer.start(job)
        return self._answerer.finish(self._limit(_QUESTION_LIMITS_S), answers.append) or answers[-1]

    def expect(self, preparations: Mapping[str, object]) -> None:
        """Name the rows to come, in order, each with a job that does its slow imports."""
        self._expected = dict(preparations) | self._expected

    def run(self, name: str, job: object, listen: Callable[[object], None]) -> Failure | None:
        """Do a job in a worker of its own, while every other worker sleeps."""
        self._dismiss_answerer()
        if name in self._expected:
            self._prepare_wave(name)
        worker = self._prepared.pop(name, None) or self._spawn(self._log(name))

        def hear(event: object) -> None:
            if isinstance(event, Stage):
                self.progress(name, event)
            else:
                listen(event)

        worker.start(job)
        failure = worker.finish(self._timeout, hear)
        self._stop(worker)
        return failure

    def slug(self, name: str) -> str:
        """A row's name as a file name, distinct from the others' even where case is ignored."""
        if name not in self._slugs:
            stem = re.sub(r"[^A-Za-z0-9=+.-]+", "_", name)[:100].strip(".") or "_"
            taken = {slug.lower() for slug in self._slugs.values()}
            self._slugs[name] = f"{stem}-{len(taken)}" if stem.lower() in taken else stem
        return self._slugs[name]

    def _prepare_wave(self, first: str) -> None:
        """Let the next few workers import side by side. All are through before any of them times a thing."""
        names = list(self._expected)[: _wave_size()]
        self.progress(first, Stage("importing libraries"))
        wave = {name: self._spawn(self._log(name)) for name in names}
        for name, worker in wave.items():
            worker.start(self._expected.pop(name))
        deadline = time.monotonic() + self._limit(_IMPORT_LIMITS_S)
        for name, worker in wave.items():
            worker.finish(deadline - time.monotonic(), lambda event: None)
            # A fault here decides nothing: the job will meet it again, and be judged then.
            if worker.ready:
                self._prepared[name] = worker
            else:
                self._stop(worker)

    def _limit(self, bounds: tuple[float, float]) -> float:
        return min(max(self._timeout, bounds[0]), bounds[1])

    def _dismiss_answerer(self) -> None:
        if self._answerer is not None:
            self._stop(self._answerer)
            self._answerer = None

    def _log(self, name: str) -> Path:
        log = (self._out or self.scratch) / f"{self.slug(name)}.log"
        if log not in self._logs:
            self._logs.add(log)
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_bytes(b"")
        return log

    def _spawn(self, log: Path) -> Worker:
        worker = Worker(self._program, log)
        self._workers.append(worker)
        self._tell_reaper(f"+{worker.pid}")
        return worker

    def _stop(self, worker: Worker, *, at_once: bool = False) -> None:
        worker.stop(at_once=at_once)
        self._workers.remove(worker)
        self._tell_reaper(f"-{worker.pid}")

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(f"{line}\n".encode())


def _wave_size() -> int:
    """Two to a core, which is then busy while one waits for the disk, in a quarter of the free memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(2 * cores, psutil.virtual_memory().available // (4 * _IDLE_WORKER_BYTES)))
