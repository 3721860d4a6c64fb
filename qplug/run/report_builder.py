"""The report of a command that is still running."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from qplug.measure.environment import describe_software
from qplug.report import write_reports
from qplug.results import BASELINE, Report, ReportKind, Result, Tuning
from qplug.run.jobs import Facts
from qplug.runtime import row_name


class ReportBuilder:
    """Collects finished rows, from any thread. `write` brings the files in `out` up to date."""

    def __init__(self, kind: ReportKind, out: Path | None) -> None:
        self._kind = kind
        self._out = out
        self._environment: dict[str, Any] = describe_software()
        self._workloads: dict[str, dict[str, Any]] = {}
        self._warnings: list[str] = []
        self._order: dict[str, int] = {}
        self._rows: dict[tuple[str, int, str], Result] = {}
        self._lock = threading.RLock()
        self.tuning: Tuning | None = None

    def plan(self, variants: Iterable[str], environment: Mapping[str, Any]) -> None:
        """Set the order of the rows, and the report's environment if it is known."""
        self.order(variants)
        self._environment = dict(environment or self._environment)

    def order(self, names: Iterable[str]) -> None:
        """Set the order of the rows, whenever each is finished."""
        self._order = {name: index for index, name in enumerate(names)}

    def learn(self, facts: Facts) -> None:
        with self._lock:
            if "device" not in self._environment:
                self._environment |= facts.environment
            self._workloads.setdefault(self._card(facts.environment), {}).update(facts.workload)
            self._warnings += facts.warnings

    def warn(self, warning: str) -> None:
        self._warnings.append(warning)

    def add(self, result: Result, cell: int = 0, environment: Mapping[str, Any] | None = None) -> None:
        """Every variant's worker times a grid's baseline, and the first on each card to do so gives its row.

        environment: where the row ran, if not in the report's own.
        """
        with self._lock:
            if environment and environment != self._environment:
                result = replace(result, environment=environment)
            name = row_name(result.variant, result.runtime)
            self._rows.setdefault((self._card(environment), cell, name), result)

    def rows_of(self, variant: str, environment: Mapping[str, Any]) -> list[Result]:
        """A variant's rows on the card of this environment."""
        with self._lock:
            wanted = (self._card(environment), variant)
            return [row for (card, _, name), row in self._rows.items() if (card, name) == wanted]

    def report(self) -> Report:
        def place(key: tuple[str, int, str]) -> tuple[str, int, bool, int]:
            card, cell, variant = key
            return card, cell, variant != BASELINE, self._order.get(variant, len(self._order))

        with self._lock:
            workload = self._workloads.get("", {})
            unlike = {card: own for card, own in self._workloads.items() if own != workload}
            results = tuple(
                replace(self._rows[key], workload=unlike.get(key[0])) for key in sorted(self._rows, key=place)
            )
            warnings = tuple(dict.fromkeys(self._warnings))
            return Report(self._environment, workload, results, self._kind, warnings, self.tuning)

    def write(self) -> None:
        """Without a row there is nothing to say, and an earlier report in the folder stays."""
        with self._lock:
            if self._out is not None and self._rows:
                write_reports(self.report(), self._out)

    def _card(self, environment: Mapping[str, Any] | None) -> str:
        """Empty for the report's own, which so comes first."""
        card = (environment or {}).get("device", "")
        return "" if card == self._environment.get("device") else str(card)
