"""The finished steps of a search, kept on disk so that an interrupted one can go on."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qplug.report.output import write_atomically


@dataclass(frozen=True)
class Steps:
    """Results by name, as JSON values. `subject` is a digest of all that they depend on."""

    subject: str = ""
    results: Mapping[str, Any] = field(default_factory=dict)

    def joined(self, later: Steps) -> Steps:
        """Those of another subject are dropped."""
        kept = self.results if later.subject == self.subject else {}
        return Steps(later.subject, {**later.results, **kept})


def read_steps(path: Path) -> Steps:
    # A file that cannot be trusted costs only time.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == _digest(stored["steps"]):
            return Steps(stored["subject"], stored["steps"])
    return Steps()


def write_steps(path: Path, steps: Steps) -> None:
    stored = {"subject": steps.subject, "checksum": _digest(steps.results), "steps": steps.results}
    write_atomically(path, json.dumps(stored))


class Journal:
    """Goes on from `earlier` if that has the same `subject`. `keep` gets all the steps after each new one."""

    def __init__(self, earlier: Steps, subject: object, keep: Callable[[Steps], None]) -> None:
        self._steps = earlier.joined(Steps(_digest(subject)))
        self._keep = keep
        self.resumed = len(self._steps.results)

    def step(self, name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The JSON values that `work` gives, or gave before the interruption."""
        if name not in self._steps.results:
            value = work()
            self._steps = self._steps.joined(Steps(self._steps.subject, {name: value}))
            self._keep(self._steps)
        result: dict[str, Any] = self._steps.results[name]
        return result


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
