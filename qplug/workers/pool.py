"""Starts one device's worker processes ahead in waves, runs one at a time, and leaves none behind."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import psutil

from qplug.workers.events import Failure, Send, Stage
from qplug.workers.interface import Pool, Progress
from qplug.workers.process import PYTHON, Worker

# An interpreter that has imported torch's CUDA build and diffusers holds about this much.
_IDLE_WORKER_BYTES = 1 << 30
# Imports say nothing about a variant, so they get a time of their own: --timeout, kept within these bounds.
_IMPORT_LIMITS_S = (90.0, 300.0)
_QUESTION_LIMITS_S = (20.0, 120.0)


class WorkerPool(Pool):
    """Use it as a context manager. `program` is the module that workers run, which calls `serve`.

    Logs go to `out`, or are thrown away with `scratch` if that is `None`.
    """

    def __init__(
        self, program: str, timeout: float, out: Path | None, progress: Progress, device: str | None = None
    ) -> None:
        super().__init__(device or "this machine", device, out, progress)
        self._program = program
        self._timeout = timeout
        self._expected: dict[str, object] = {}
        self._prepared: dict[str, Worker] = {}
        self._answerer: Worker | None = None
        self._workers: list[Worker] = []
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

    def fetch(self, source: Path, destination: Path) -> None:
        shutil.copytree(source, destination, dirs_exist_ok=True)

    def ask(self, job: object) -> object:
        answers: list[object] = []
        return self._answer(job, self._limit(_QUESTION_LIMITS_S), answers.append) or answers[-1]

    def rewrite(self, file: Path, job_for: Callable[[str], object]) -> Failure | None:
        if failure := self._answer(job_for(str(file)), self._timeout, lambda event: None):
            # It may be stuck, with the device's memory.
            self._dismiss_answerer()
        return failure

    def expect(self, preparations: Mapping[str, object]) -> None:
        self._expected |= {name: job for name, job in preparations.items() if name not in self._prepared}

    def run(self, name: str, job: object, listen: Send) -> Failure | None:
        self._dismiss_answerer()
        if name in self._expected:
            self._prepare_wave(name)
        worker = self._prepared.pop(name, None) or self._spawn(self._log(name))
        worker.start(job)
        failure = worker.finish(self._timeout, self._showing_stages(name, listen))
        self._stop(worker)
        return failure

    def _prepare_wave(self, first: str) -> None:
        """Let the next few workers import side by side. All are through before any of them times a thing."""
        names = list(dict.fromkeys([first, *self._expected]))[: _wave_size()]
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

    def _answer(self, job: object, timeout: float, listen: Send) -> Failure | None:
        if self._answerer is None or not self._answerer.ready:
            self._dismiss_answerer()
            self._answerer = self._spawn(self.scratch / "questions.log")
        self._answerer.start(job)
        return self._answerer.finish(timeout, listen)

    def _dismiss_answerer(self) -> None:
        if self._answerer is not None:
            self._stop(self._answerer)
            self._answerer = None

    def _log(self, name: str) -> Path:
        log = (self.out or self.scratch) / f"{self.slug(name)}.log"
        if log not in self._logs:
            self._logs.add(log)
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_bytes(b"")
        return log

    def _variables(self) -> Mapping[str, str]:
        """Give the environment variables of a new worker."""
        return os.environ

    def _spawn(self, log: Path) -> Worker:
        worker = Worker(self._program, log, self._check_alive, self._variables())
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
    """Allow two to a core, so that it is busy while one waits for the disk, in a quarter of free memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(2 * cores, psutil.virtual_memory().available // (4 * _IDLE_WORKER_BYTES)))
