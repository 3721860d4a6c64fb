"""A process that outlives the command by a moment, to kill its workers and remove its scratch folder.

The pool writes `+PID` when it starts a worker and `-PID` when it has stopped one. However it ends,
even by SIGKILL, the pipe closes. A worker could not see to this itself while it is stuck in native code.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys

import psutil


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill_all(pid: int, children: list[psutil.Process]) -> None:
    """Kill a worker's process group, which has its orphans, and its `children`, which may have left it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()


def main(scratch: str) -> None:
    workers: set[int] = set()
    for line in sys.stdin:
        (workers.add if line.startswith("+") else workers.discard)(int(line[1:]))
    for pid in workers:
        kill_all(pid, descendants(pid))
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
