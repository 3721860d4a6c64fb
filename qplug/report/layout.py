"""Arranges a report as a document: its heading, its tables and the notes below them."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from qplug.measure.metrics import label, size
from qplug.registry import REPORTS, find_entry_point
from qplug.report.cards import by_card
from qplug.report.columns import name_of
from qplug.report.document import (
    Advice,
    Award,
    Document,
    Notes,
    Section,
    Table,
    filled,
    nonempty,
    text_column,
)
from qplug.results import Report, Result

Figures = dict[str, list[Element]]

# Notes say which path a backend took, so they are never hidden.
_IN_BRIEF = ("Failed or skipped", "Warnings", "Notes")
_CHANGED_IN_BRIEF = 2


class Layout:
    """What all reports show. A command adds its own sections in a subclass, under `qplug.reports`."""

    def __init__(self, report: Report) -> None:
        self.report = report

    def subject(self) -> str:
        raise NotImplementedError

    def tables(self, wins_only: bool) -> list[Table]:
        raise NotImplementedError

    def page_tables(self) -> list[Table]:
        return self.tables(wins_only=False)

    def brief_table(self) -> Table | None:
        """Without `--wide`, it takes the place of a terminal's tables, lesser notes and conclusion."""
        return None

    def answer(self) -> list[Advice]:
        """The lines that end the terminal's text, and that open the other forms."""
        return []

    def awards(self) -> Iterable[Award]:
        """The cards that lead the page."""
        return ()

    def wins(self) -> list[Result]:
        """The rows that `--wins-only` keeps."""
        return []

    def conclusion(self) -> list[Section]:
        """What ends the text, below the notes."""
        return []

    def figures(self) -> tuple[Figures, Figures]:
        """The page's sections above the results, and those below them."""
        return {}, {}

    def heading(self) -> str:
        """One line that says what was measured, and on what."""
        workload, environment = self.report.workload, self.report.environment
        # What differs from row to row stands in the table.
        varied = {key for result in self.report.results for key in result.case or {}}
        shape = [key for key in ("batch", "seq_len") if workload.get(key) and key not in varied]
        facts = [
            self.subject(),
            workload.get("dtype"),
            *(f"{key} {workload[key]}" for key in shape),
            environment.get("device"),
            environment.get("torch") and f"torch {environment['torch']}",
        ]
        return ", ".join(str(fact) for fact in facts if fact)

    def page_results(self) -> list[Section]:
        return nonempty([*self.page_tables(), _changed_inputs(self.report), *_notes(self.report)])

    def document(self, wins_only: bool, wide: bool) -> Document:
        notes = _notes(self.report)
        blocks: list[Section]
        if not wide and (table := self.brief_table()):
            blocks = [
                table,
                _changed_inputs(self.report, _CHANGED_IN_BRIEF),
                *(each for each in notes if each.title in _IN_BRIEF),
            ]
        else:
            blocks = [*self.tables(wins_only), _changed_inputs(self.report), *notes, *self.conclusion()]
        return Document(self.heading(), nonempty(blocks), self.answer())


def layout_of(report: Report) -> Layout:
    return _layout_class("tune" if report.tuning else report.kind)(report)


def layouts_of(report: Report) -> list[Layout]:
    """One for each kind of device."""
    return [layout_of(part) for part in by_card(report).values()]


@functools.cache
def _layout_class(name: str) -> type[Layout]:
    kind: type[Layout] = find_entry_point(REPORTS, name).load()
    return kind


def _changed_inputs(report: Report, most: int | None = None) -> Table:
    """Set each variant's results beside the baseline's. A run at several shapes shows them for the first."""
    by_name: dict[str, Result] = {}
    for result in report.results:
        by_name.setdefault(name_of(result), result)
    rows = [(name, each) for name, result in by_name.items() for each in result.changed_inputs[:most]]
    columns = [
        text_column("input", (each.input for _, each in rows)),
        *filled([text_column("expected", (each.expected for _, each in rows))]),
        text_column("baseline's result", (each.baseline for _, each in rows)),
        text_column("variant's result", (each.result for _, each in rows)),
    ]
    return Table(
        "Inputs whose results changed most", [text_column("variant", (name for name, _ in rows))], columns, ()
    )


def _notes(report: Report) -> list[Notes]:
    """Everything that a row says in words, with equal sentences gathered."""
    results = report.results
    return [
        Notes("Failed or skipped", _gather(results, _refusal)),
        Notes("Warnings", [*report.warnings, *_gather(results, lambda result: result.warnings)]),
        Notes("Layers left as they were", _gather(results, _skipped_layers)),
        # A grid's rows are single layers, which leave only a bias.
        Notes("Bytes left as they were", _gather(results, _left_bytes) if report.kind == "run" else []),
        Notes("Not measured", _gather(results, _absences)),
        Notes("Notes", _gather(results, lambda result: result.notes)),
        Notes("Ran in another environment", _gather(results, lambda result: _differences(result, report))),
    ]


def _gather(results: Sequence[Result], sentences: Callable[[Result], Iterable[str]]) -> list[str]:
    """A line for each distinct sentence, after the variants that it holds for."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        for sentence in sentences(result):
            counts[sentence][name_of(result)] += 1
    cases = Counter(map(name_of, results))

    def name(variant: str, count: int) -> str:
        return variant if count == cases[variant] else f"{variant} ({count} of {cases[variant]} cases)"

    return [
        f"{', '.join(name(*entry) for entry in variants.items())}: {sentence}"
        for sentence, variants in counts.items()
    ]


def _refusal(result: Result) -> Iterator[str]:
    if result.status != "ok":
        yield f"{result.status}: {result.reason or 'no reason was given'}"


def _differences(result: Result, report: Report) -> Iterator[str]:
    own = result.environment or {}
    if facts := [f"{key} {fact}" for key, fact in own.items() if fact != report.environment.get(key)]:
        yield ", ".join(facts)


def _skipped_layers(result: Result) -> Iterator[str]:
    if result.layers and result.layers.skipped:
        yield "; ".join(f"{reason} ({count})" for reason, count in result.layers.skipped.items())


def _left_bytes(result: Result) -> Iterator[str]:
    if result.left_bytes:
        yield "; ".join(f"{reason} ({size(count)})" for reason, count in result.left_bytes.items())


def _absences(result: Result) -> Iterator[str]:
    for reason in dict.fromkeys(result.absent.values()):
        names = [label(name) for name, cause in result.absent.items() if cause == reason]
        yield f"{', '.join(names)} ({reason})"
