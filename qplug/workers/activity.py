"""Tells a worker that has hung from one that is merely slow, by the work that its processes do."""

from __future__ import annotations

import contextlib
import time

import psutil

from qplug.workers.reaper import descendants

# Looking takes processor time from the timings, and so is done rarely.
LOOK_EVERY_S = 5.0
PATIENCE_S = 120.0
# A server that waits for requests still polls, and one that reads a slow disk computes little.
_BUSY_SHARE = 0.02


class Activity:
    """Watches a process and its descendants. `seen` keeps those that may since have lost their parent."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._busy_s: dict[psutil.Process, float] = {}
        self._busy_s_then = 0.0
        self._looked = self._last_busy = time.monotonic()

    @property
    def seen(self) -> list[psutil.Process]:
        return list(self._busy_s)

    def begin(self) -> None:
        """The time for which they waited for a job does not count."""
        self._last_busy = time.monotonic()

    def has_stopped(self, *, watched: bool) -> bool:
        """Say whether they have done next to nothing for a long time, all of which they were `watched`."""
        now = time.monotonic()
        if not watched:
            self._last_busy = now
        elif now - self._looked >= LOOK_EVERY_S:
            self._looked, busy_s = now, self._total_busy_s()
            if busy_s - self._busy_s_then > _BUSY_SHARE * (now - self._last_busy):
                self._last_busy, self._busy_s_then = now, busy_s
        return now - self._last_busy > PATIENCE_S

    def _total_busy_s(self) -> float:
        with contextlib.suppress(psutil.Error):
            for process in [psutil.Process(self._pid), *descendants(self._pid)]:
                with contextlib.suppress(psutil.Error):
                    # The four are its own times, and those of the children that it has waited for.
                    self._busy_s[process] = sum(process.cpu_times()[:4])
        return sum(self._busy_s.values())
