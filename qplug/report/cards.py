"""Splits a report over unlike devices, whose timings cannot be compared, into one for each kind."""

from __future__ import annotations

import re
from dataclasses import replace

from qplug.results import Report, Result


def card_of(result: Result, report: Report) -> str:
    return str((result.environment or report.environment).get("device", ""))


def by_card(report: Report) -> dict[str, Report]:
    """Each has the environment and the workload of its card. A report with no rows stays as it is."""
    groups: dict[str, list[Result]] = {}
    for result in report.results:
        groups.setdefault(card_of(result, report), []).append(result)
    parts: dict[str, Report] = {}
    for card, results in groups.items():
        part = replace(report, results=tuple(results), warnings=() if parts else report.warnings)
        if card != report.environment.get("device", ""):
            workload = results[0].workload or report.workload
            part = replace(part, environment=results[0].environment or {}, workload=workload)
        parts[card] = part
    return parts or {str(report.environment.get("device", "")): report}


def card_folder(card: str) -> str:
    """The subfolder of `--out` for a card that is not the report's own."""
    return "on-" + re.sub(r"[^A-Za-z0-9]+", "-", card).strip("-")
