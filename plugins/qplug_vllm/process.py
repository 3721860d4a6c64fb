"""The session's handle on the process that runs `engine.py`."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

import qplug

_POLL_S = 0.25
_EXIT_S = 10.0
_MAX_CAUSE_LENGTH = 600


class EngineProcess:
    """It stays in its parent's process group, so that whoever kills the worker kills vLLM too."""

    def __init__(self, python: Path, variables: Mapping[str, str], scratch: Path) -> None:
        self._log = scratch / "vllm.log"
        self._descendants: set[psutil.Process] = set()
        ours, theirs = os.pipe()
        self._replies = os.fdopen(ours, encoding="utf-8")
        with self._log.open("wb") as log, os.fdopen(theirs, "w"):
            self._process = subprocess.Popen(
                [python, "-u", Path(__file__).with_name("engine.py"), str(theirs)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                env=variables,
                # vLLM runs `python -m`, which would import from the user's folder.
                cwd=scratch,
                encoding="utf-8",
            )

    def call(self, method: str, **arguments: Any) -> Any:
        """Return what the engine's method does. Raises `QplugError` if it raises or the process dies."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        # The pipe alone would not tell of a death: a child that vLLM forked keeps it open.
        while (
            not (ready := select.select([self._replies], [], [], _POLL_S)[0]) and self._process.poll() is None
        ):
            self._note_descendants()
        self._note_descendants()
        if not (line := self._replies.readline() if ready else ""):
            raise self._failure(self._fate())
        if "error" in (reply := json.loads(line)):
            raise self._failure(f"could not {method} the model: {reply['error']}")
        return reply["result"]

    def listening_addresses(self) -> list[str]:
        """List the IP address of each TCP socket on which vLLM accepts connections."""
        sockets = []
        for process in (psutil.Process(self._process.pid), *self._descendants):
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += process.net_connections("tcp")
        return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]

    def close(self) -> None:
        """Let vLLM remove its shared memory and its files, and then kill whatever is left."""
        assert self._process.stdin is not None
        self._note_descendants()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        self._process.kill()
        self._process.wait()
        for process in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._replies.close()

    def _note_descendants(self) -> None:
        """After a crash, nothing would lead to them."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))

    def _fate(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, as happens when memory runs out"
        how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return f"{how}, after: {lines[-1]}" if lines else how

    def _failure(self, cause: str) -> qplug.QplugError:
        # The scratch folder will go, and the worker's own log stays.
        sys.stderr.write(self._log.read_text(errors="replace"))
        return qplug.QplugError(textwrap.shorten(f"vLLM {cause}", _MAX_CAUSE_LENGTH))
