"""Runs llama.cpp's programs, and reads their lines as they come."""

from __future__ import annotations

import contextlib
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

import qplug

SCORER, BENCH, BATCHED_BENCH = PROGRAMS = ("llama-perplexity", "llama-bench", "llama-batched-bench")
# A line of the log may begin with its time and a letter for its level.
_PREFIX = re.compile(r"^[\d.]+ [A-Z] ")
_FAULT = re.compile(r"^[\d.]+ E |error|fail|assert|abort|exception|inconsistent", re.IGNORECASE)


class Program:
    """Holds a running program, whose log goes to a file.

    The programs exit without waiting for their output, which loses its last lines on a busy machine. So each
    is asked for more work than is wanted, and is stopped once the wanted lines have come.
    """

    def __init__(self, process: subprocess.Popen[bytes], name: str, log: Path) -> None:
        self._process, self._name, self._log = process, name, log

    def write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        # If it has ended, the next read says why.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def read(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Wait for the next line of output that matches."""
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if match := pattern.search(line.decode(errors="replace")):
                return match
        status = self._process.wait()
        lines = self.log().strip().splitlines()
        cause = next(filter(_FAULT.search, lines), lines[-1] if lines else "it gave no reason")
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        raise qplug.QplugError(f"{self._name} {ending}: {_PREFIX.sub('', cause)}")

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def resident_bytes(self) -> int:
        """Return 0 if it has ended."""
        return psutil.Process(self._process.pid).memory_info().rss


@contextlib.contextmanager
def running(name: str, arguments: list[object], scratch: Path) -> Iterator[Program]:
    log, pipe = scratch / f"{name}.log", subprocess.PIPE
    with log.open("wb") as errors:
        process = subprocess.Popen([name, *map(str, arguments)], stdin=pipe, stdout=pipe, stderr=errors)
    with contextlib.suppress(BrokenPipeError), process:
        try:
            yield Program(process, name, log)
        finally:
            process.kill()


def answer(name: str, question: str) -> str:
    """Return what a program prints for a question about its build, such as --version."""
    done = subprocess.run([name, question], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return (done.stdout + done.stderr).decode(errors="replace")
