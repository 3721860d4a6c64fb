"""A report as CSV: a line for each result, figures unrounded, and text that no spreadsheet will evaluate."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable

from qplug.report.cards import by_card, card_of
from qplug.report.columns import case_keys, metric_names
from qplug.report.document import printable
from qplug.results import Report, Result

_BEFORE = ("variant", "status", "implementation", "layers_quantized", "layers_skipped")
_AFTER = ("simulated", "reason", "warnings", "skip_reasons", "absent", "notes", "left_bytes", "runtime")
_BOUNDS = ("low", "high", "stderr")


def to_csv(report: Report) -> str:
    results = report.results
    keys = case_keys(result.case or {} for result in results)
    unlike = ["device"] if len(by_card(report)) > 1 else []
    figures = [
        (name, part)
        for name in metric_names(results)
        for part in ("value", *_BOUNDS)
        if any(_figure(result, name, part) is not None for result in results)
    ]
    # A plugin may call its metric "status", and two columns must not share a name.
    taken = {*unlike, *keys, *_BEFORE, *_AFTER}
    headers = []
    for name, part in figures:
        header = name if part == "value" else f"{name}_{part}"
        while header in taken:
            header = f"metric_{header}"
        taken.add(header)
        headers.append(header)

    lines: list[Iterable[object]] = [[*unlike, *keys, *_BEFORE, *headers, *_AFTER]]
    for result in results:
        case = map((result.case or {}).get, keys)
        values = (_figure(result, name, part) for name, part in figures)
        card = [card_of(result, report)] if unlike else []
        lines.append([*card, *case, *_before(result), *values, *_after(result)])
    return csv_text(lines)


def csv_text(lines: Iterable[Iterable[object]]) -> str:
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(map(_inert, lines))
    return stream.getvalue()


def _figure(result: Result, name: str, part: str) -> float | None:
    return getattr(result.metrics.get(name), part, None)


def _before(result: Result) -> list[object]:
    layers = result.layers
    counts = [layers.quantized, sum(layers.skipped.values())] if layers else [None, None]
    return [result.variant, result.status, result.implementation, *counts]


def _after(result: Result) -> list[str | None]:
    skipped = result.layers.skipped if result.layers else {}
    return [
        " | ".join(name for name, metric in result.metrics.items() if metric.simulated),
        result.reason,
        " | ".join(result.warnings),
        " | ".join(f"{reason} ({count})" for reason, count in skipped.items()),
        " | ".join(f"{name} ({reason})" for name, reason in result.absent.items()),
        " | ".join(result.notes),
        " | ".join(f"{reason} ({count})" for reason, count in result.left_bytes.items()),
        result.runtime,
    ]


def _inert(cells: Iterable[object]) -> list[object]:
    """The cells, with an apostrophe before any text that a spreadsheet would take for a formula."""
    texts = [printable(cell) if isinstance(cell, str) else cell for cell in cells]
    return [
        f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell for cell in texts
    ]
