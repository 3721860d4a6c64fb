"""The report of a command that is still running."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from qplug.measure.environment import describe_software
from qplug.report import write_reports
from qplug.results import BASELINE, Report, ReportKind, Result, Tuning
from qplug.run.jobs import Facts


class ReportBuilder:
    """Collects finished rows. `write` brings the files in `out` up to date."""

    def __init__(self, kind: ReportKind, out: Path | None) -> None:
        self._kind = kind
        self._out = out
        self._environment: dict[str, Any] = describe_software()
        self._workload: dict[str, Any] = {}
        self._warnings: list[str] = []
        self._cells: dict[int, dict[str, Result]] = {}
        self.tuning: Tuning | None = None

    def learn(self, facts: Facts) -> None:
        self._environment |= facts.environment
        self._workload |= facts.workload
        self._warnings += facts.warnings

    def warn(self, warning: str) -> None:
        self._warnings.append(warning)

    def add(self, result: Result, cell: int = 0) -> None:
        """Every variant's worker times a grid's baseline, and the first one to do so gives its row."""
        self._cells.setdefault(cell, {}).setdefault(result.variant, result)

    def report(self) -> Report:
        results = tuple(
            result
            for _, rows in sorted(self._cells.items())
            for result in sorted(rows.values(), key=lambda row: row.variant != BASELINE)
        )
        warnings = tuple(dict.fromkeys(self._warnings))
        return Report(self._environment, self._workload, results, self._kind, warnings, self.tuning)

    def write(self) -> None:
        """Without a row there is nothing to say, and an earlier report in the folder stays."""
        if self._out is not None and self._cells:
            write_reports(self.report(), self._out)
