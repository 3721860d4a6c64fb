"""The finished steps of a search, kept on disk so that an interrupted one can go on."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qplug.report.output import write_atomically


class Journal:
    """Steps by name. `subject` is all that their results depend on: those of another subject are dropped."""

    def __init__(self, path: Path, subject: object) -> None:
        self._path = path
        self._subject = _digest(subject)
        self._steps: dict[str, Any] = {}
        # A file that cannot be trusted costs only time.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            if stored["subject"] == self._subject and stored["checksum"] == _digest(stored["steps"]):
                self._steps = stored["steps"]
        self.resumed = len(self._steps)

    def step(self, name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The JSON values that `work` gives, or gave before the interruption."""
        if name not in self._steps:
            self._steps[name] = work()
            stored = {"subject": self._subject, "checksum": _digest(self._steps), "steps": self._steps}
            write_atomically(self._path, json.dumps(stored))
        result: dict[str, Any] = self._steps[name]
        return result


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
