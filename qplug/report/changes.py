"""What changed between two reports, beyond the noise."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, fields
from typing import Any

from qplug.measure.metrics import style
from qplug.measure.statistics import median_interval
from qplug.records import Metric
from qplug.report.cards import by_card, card_of
from qplug.report.columns import name_of
from qplug.report.document import EMPTY, Cell, Column, Document, Notes, Table, nonempty, text_column
from qplug.report.layout import layout_of
from qplug.report.markdown import to_markdown
from qplug.report.output import Format
from qplug.report.spreadsheet import csv_text
from qplug.report.terminal import to_text
from qplug.results import Report, Result

# Even a figure with no spread moves a little with the order of floating-point sums.
MIN_CHANGE = 0.01
# These come from one reading of a clock or of the allocator. With no interval, only a large move counts.
SINGLE_READINGS = frozenset(
    {
        "latency_min_ms",
        "load_s",
        "quantize_s",
        "first_call_s",
        "tops",
        "decode_tokens_per_s",
        "peak_memory_bytes",
    }
)
MIN_SINGLE_READING_CHANGE = 0.25
# These are expected to differ: they are what a comparison is usually about.
REVISION_KEYS = frozenset({"git_sha", "qplug"})


@dataclass(frozen=True)
class Change:
    """One figure of one row. `verdict` is "better", "worse", or "changed" for a plugin's metric."""

    row: str
    metric: str
    before: float
    after: float
    verdict: str


@dataclass(frozen=True)
class Comparison:
    """`events` are changes that are no figure: a row that failed, or another implementation."""

    heading: str
    changes: list[Change]
    events: list[str]
    warnings: list[str]
    failures: list[str]


def compare_reports(before: Report, after: Report, *, fail_if_slower: float | None = None) -> Comparison:
    """`fail_if_slower` is in percent. Without it nothing counts as a failure."""
    with_cards = len(by_card(before)) > 1 or len(by_card(after)) > 1
    old, new = _by_name(before, with_cards), _by_name(after, with_cards)
    changes = [change for name in old if name in new for change in _changes(name, old[name], new[name])]
    events = [f"{name}: {event}" for name in old | new for event in _events(old.get(name), new.get(name))]
    warnings = [
        *_differences(
            "workload", {"kind": before.kind, **before.workload}, {"kind": after.kind, **after.workload}
        ),
        *_differences("machine", before.environment, after.environment),
    ]
    failures: list[str] = []
    if fail_if_slower is not None:
        for message, is_certain in _slowdowns(old, new, fail_if_slower):
            (failures if is_certain else warnings).append(message)
    return Comparison(layout_of(after).heading(), changes, events, warnings, failures)


def render_comparison(comparison: Comparison, format: Format = "table") -> str:
    if format == "json":
        return json.dumps(asdict(comparison), indent=1, allow_nan=False) + "\n"
    if format == "csv":
        return csv_text([[field.name for field in fields(Change)], *map(astuple, comparison.changes)])
    verdict = [] if comparison.changes else ["no figure changed beyond the noise"]
    blocks = nonempty(
        [
            _table(comparison.changes),
            Notes("Other changes" if comparison.changes else "Changes", [*verdict, *comparison.events]),
            Notes("Warnings", comparison.warnings),
            Notes("Check failed", comparison.failures),
        ]
    )
    document = Document(comparison.heading, blocks)
    return to_text(document) if format == "table" else to_markdown(document)


def _by_name(report: Report, with_cards: bool) -> dict[str, Result]:
    def name(result: Result) -> str:
        case = (f"{key}={x}" for key, x in sorted((result.case or {}).items()))
        return " ".join([name_of(result), *case, *([f"on {card_of(result, report)}"] if with_cards else [])])

    return {name(result): result for result in report.results}


def _bounds(metric: Metric) -> tuple[float, float]:
    if metric.low is not None and metric.high is not None:
        return metric.low, metric.high
    if metric.samples and metric.stderr is None:
        return median_interval(metric.samples)
    reach = 2 * (metric.stderr or 0)
    return metric.value - reach, metric.value + reach


def _apart(before: Metric, after: Metric) -> bool:
    """Whether the two 95% intervals share no value."""
    (old_low, old_high), (new_low, new_high) = _bounds(before), _bounds(after)
    return new_low > old_high or new_high < old_low


def _is_single_reading(metric: Metric) -> bool:
    return metric.name in SINGLE_READINGS and metric.low is None and not metric.samples


def _beyond_noise(before: Metric, after: Metric) -> bool:
    if _is_single_reading(before):
        return not math.isclose(before.value, after.value, rel_tol=MIN_SINGLE_READING_CHANGE)
    return _apart(before, after)


def _changes(row: str, old: Result, new: Result) -> Iterator[Change]:
    for name, before in old.metrics.items():
        after = new.metrics.get(name)
        if after is None or not _beyond_noise(before, after):
            continue
        if not math.isclose(before.value, after.value, rel_tol=MIN_CHANGE):
            better = style(name).better
            rose = after.value > before.value
            verdict = "changed" if better is None else "better" if rose == (better == "higher") else "worse"
            yield Change(row, name, before.value, after.value, verdict)


def _events(old: Result | None, new: Result | None) -> Iterator[str]:
    if old is None or new is None:
        yield f"only in the {'second' if old is None else 'first'} report"
    elif old.status != new.status:
        yield f"was {old.status}, and is now {new.status}" + (f": {new.reason}" if new.reason else "")
    else:
        if old.implementation != new.implementation:
            yield f"ran {old.implementation}, and now runs {new.implementation}"
        if old.layers and new.layers and old.layers.quantized != new.layers.quantized:
            yield f"quantized {old.layers.quantized} layers, and now {new.layers.quantized}"
        if lost := [name for name in old.metrics if name not in new.metrics]:
            yield f"no longer has {', '.join(lost)}"


def _differences(subject: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    facts = [
        f"{key} was {before.get(key, 'absent')} and is {after.get(key, 'absent')}"
        for key in {**before, **after}
        if key not in REVISION_KEYS and before.get(key) != after.get(key)
    ]
    if facts:
        yield f"the {subject} differs, so the figures may not be comparable: {'; '.join(facts)}"


def _slowdowns(
    old: Mapping[str, Result], new: Mapping[str, Result], percent: float
) -> Iterator[tuple[str, bool]]:
    """Each objection, and whether it is certain. A figure that went missing is one: a crash must not pass."""
    speeds = [
        (name, metric)
        for name, result in old.items()
        for metric in result.metrics.values()
        if style(metric.name).group == "speed" and metric.value > 0
    ]
    if not speeds:
        yield "the first report holds no timing to compare with", True
    for name, before in speeds:
        after = new[name].metrics.get(before.name) if name in new else None
        if after is None:
            yield f"{name}: the second report has no {style(before.name).label}", True
        elif slower := _slowdown(before, after, percent):
            is_certain = _beyond_noise(before, after)
            doubt = "" if is_certain else " but within the noise; raise --repeats"
            yield f"{name}: {slower}, over the limit of {percent:g}%{doubt}", is_certain


def _slowdown(before: Metric, after: Metric, percent: float) -> str | None:
    """The change in words, if the same work takes over `percent` longer. Half the rate is 100% longer."""
    title, limit = style(before.name).label, 1 + percent / 100
    if style(before.name).better == "lower":
        is_slower = after.value > limit * before.value
        return f"{title} rose by {after.value / before.value - 1:.1%}" if is_slower else None
    if before.value <= limit * after.value:
        return None
    longer = before.value / after.value - 1 if after.value else math.inf
    return f"{title} fell by {1 - after.value / before.value:.1%}, which is {longer:.1%} more time"


def _table(changes: list[Change]) -> Table:
    def figures(header: str, values: list[float]) -> Column:
        forms = [style(change.metric).format for change in changes]
        return Column(header, [Cell(form(value), value) for form, value in zip(forms, values, strict=True)])

    growths = [change.after / change.before - 1 if change.before > 0 else None for change in changes]
    return Table(
        "Changes beyond the noise",
        [
            text_column("row", (change.row for change in changes)),
            text_column("metric", (style(change.metric).label for change in changes)),
        ],
        [
            figures("before", [change.before for change in changes]),
            figures("after", [change.after for change in changes]),
            Column(
                "change", [EMPTY if growth is None else Cell(f"{growth:+.1%}", growth) for growth in growths]
            ),
            text_column("verdict", (change.verdict for change in changes)),
        ],
    )
