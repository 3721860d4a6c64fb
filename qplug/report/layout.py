"""Arranges a report as a document: its heading, its tables and the notes below them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from qplug.report.columns import implementation_column, layers_column, metric_column, metric_names
from qplug.report.document import Block, Cell, Column, Document, Notes, Table, filled, nonempty, text_column
from qplug.report.grids import grid_tables
from qplug.report.metrics import label, percent, style
from qplug.results import BASELINE, Report, Result, Tuning

WORST_LAYERS_SHOWN = 5


def arrange(report: Report, *, wins_only: bool = False) -> Document:
    tuning = _tuning_blocks(report.tuning) if report.tuning else []
    return Document(heading(report), [*tables_and_notes(report, wins_only=wins_only), *nonempty(tuning)])


def tables_and_notes(report: Report, *, wins_only: bool = False) -> list[Block]:
    if report.kind == "run":
        return nonempty([_run_table(report.results), *_notes(report)])
    return nonempty([*grid_tables(report, wins_only=wins_only), *_notes(report)])


def heading(report: Report) -> str:
    """One line that says what was measured, and on what."""
    workload, environment = report.workload, report.environment
    subject = workload.get("model", "qplug run") if report.kind == "run" else f"bench {report.kind}"
    facts = [
        subject,
        workload.get("dtype"),
        *(f"{key} {workload[key]}" for key in ("batch", "seq_len") if workload.get(key)),
        environment.get("device"),
        environment.get("torch") and f"torch {environment['torch']}",
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def _run_table(results: Sequence[Result]) -> Table:
    names = metric_names(results)
    # The minimum earns its width only in a table of exported models, which have no second clock.
    if "disk_ratio" not in names:
        names = [name for name in names if name != "latency_min_ms"]
    metrics = [metric_column(name, results) for name in names]
    speed = [column for column in metrics if column.group == "speed"]
    rest = [column for column in metrics if column.group != "speed"]
    columns = [implementation_column(results), *speed, layers_column(results), *rest]
    return Table("", [text_column("variant", (result.variant for result in results))], filled(columns))


def _notes(report: Report) -> list[Block]:
    """Everything that a row says in words, with equal sentences gathered."""
    results = report.results
    return [
        Notes("Failed or skipped", _gather(results, _refusal)),
        Notes("Warnings", [*report.warnings, *_gather(results, lambda result: result.warnings)]),
        Notes("Layers left as they were", _gather(results, _skipped_layers)),
        Notes("Not measured", _gather(results, _absences)),
        Notes("Notes", _gather(results, lambda result: result.notes)),
    ]


def describe_goal(tuning: Tuning) -> str:
    bound = "at least" if style(tuning.metric).better == "higher" else "at most"
    return f"least {tuning.objective} with {label(tuning.metric)} {bound} {tuning.limit:g}"


def _tuning_blocks(tuning: Tuning) -> list[Block]:
    worst = [
        layer
        for variant in dict.fromkeys(layer.variant for layer in tuning.worst_layers)
        for layer in [layer for layer in tuning.worst_layers if layer.variant == variant][:WORST_LAYERS_SHOWN]
    ]
    table = Table(
        "The layers that cause most error (estimated, each on its own)",
        [text_column("layer", (layer.layer for layer in worst))],
        [
            text_column("with", (layer.variant for layer in worst)),
            Column("share of error", [Cell(percent(layer.share), layer.share) for layer in worst]),
            text_column("chosen", (layer.chosen for layer in worst)),
        ],
    )
    answer = "nothing beats the baseline" if tuning.chosen == BASELINE else tuning.chosen
    return [table, Notes("Tried", tuning.attempts), Notes("Result", [f"{describe_goal(tuning)}: {answer}"])]


def _gather(results: Sequence[Result], sentences: Callable[[Result], Iterable[str]]) -> list[str]:
    """A line for each distinct sentence, after the variants that it holds for."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        for sentence in sentences(result):
            counts[sentence][result.variant] += 1
    cases = Counter(result.variant for result in results)

    def name(variant: str, count: int) -> str:
        return variant if count == cases[variant] else f"{variant} ({count} of {cases[variant]} cases)"

    return [
        f"{', '.join(name(*entry) for entry in variants.items())}: {sentence}"
        for sentence, variants in counts.items()
    ]


def _refusal(result: Result) -> Iterator[str]:
    if result.status != "ok":
        yield f"{result.status}: {result.reason or 'no reason was given'}"


def _skipped_layers(result: Result) -> Iterator[str]:
    if result.layers and result.layers.skipped:
        yield "; ".join(f"{reason} ({count})" for reason, count in result.layers.skipped.items())


def _absences(result: Result) -> Iterator[str]:
    for reason in dict.fromkeys(result.absent.values()):
        names = [label(name) for name, cause in result.absent.items() if cause == reason]
        yield f"{', '.join(names)} ({reason})"
