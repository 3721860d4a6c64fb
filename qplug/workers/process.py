"""The pool's handle on one worker process."""

from __future__ import annotations

import contextlib
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from qplug.workers.activity import Activity
from qplug.workers.events import Done, Failure, Stage, Turn, decode, encode
from qplug.workers.reaper import descendants, kill_all

# Without -P, a `random.py` or a `torch/` in the user's folder would take the place of the real one.
PYTHON = (sys.executable, "-P", "-u", "-m")
_POLL_S = 0.25
_EXIT_S = 5.0


class Worker:
    """A fresh interpreter in a session of its own, so that Ctrl-C reaches the command alone."""

    def __init__(
        self, program: str, log: Path, check: Callable[[], None], variables: Mapping[str, str]
    ) -> None:
        """`check` is called again and again during a job, and ends the wait for it by raising."""
        self._check = check
        # A model built by walking a set must come out the same in every worker.
        environment = {"PYTHONHASHSEED": "0", **variables}
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*PYTHON, program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._activity = Activity(self.pid)
        self._busy = False
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def ready(self) -> bool:
        """Whether it is alive and has finished its last job."""
        return not self._busy and self._process.poll() is None

    def start(self, job: object) -> None:
        assert self._process.stdin is not None
        self._busy = True
        self._activity.begin()
        # If the worker has died, `finish` will say how.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(encode(job))
            self._process.stdin.flush()

    def finish(self, timeout: float, listen: Callable[[object], None]) -> Failure | None:
        """Pass the job's events to `listen` until it ends, the worker dies or `timeout` seconds are over."""
        deadline = time.monotonic() + timeout
        stage = Stage("starting")
        while True:
            self._check()
            gone = self._process.poll() is not None
            try:
                event = self._events.get(timeout=_POLL_S)
            except queue.Empty:
                # The pipe alone would not tell: a child that the worker forked keeps it open.
                if gone:
                    return Failure(f"the worker {self._fate()} while {stage.text}", stage=stage)
                event = None
            if isinstance(event, Done | Failure):
                self._busy = False
                return replace(event, stage=stage) if isinstance(event, Failure) else None
            if isinstance(event, Stage):
                stage = event
            elif isinstance(event, Turn):
                deadline = time.monotonic() + timeout
            if event is not None:
                listen(event)
            if self._activity.has_stopped(watched=stage.watched):
                return Failure(f"it hung while {stage.text}: its processes stood still", stage=stage)
            if time.monotonic() > deadline:
                reason = f"timed out after {timeout:g} s while {stage.text}; raise --timeout if it needs more"
                return Failure(reason, stage=stage)

    def stop(self, *, at_once: bool = False) -> None:
        """End the worker and all that it started. An idle one first gets to run its exit handlers."""
        assert self._process.stdin is not None
        children = descendants(self.pid) if self._process.poll() is None else []
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        if self.ready and not at_once:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_S)
        kill_all(self.pid, [*children, *self._activity.seen])
        self._process.wait()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # A start-up script may print before the worker takes over, and a kill may cut a line short.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    self._events.put(decode(line))

    def _fate(self) -> str:
        status = self._process.returncode
        if status >= 0:
            return f"exited with status {status} and no result"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, as happens when memory runs out,"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
