"""The tables of `qplug bench`: a row for each case, and the summaries below."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean

from qplug.measure.metrics import CLOCKS, EAGER, STYLES, Clock, label, number, percent, ratio
from qplug.report.columns import (
    case_cell,
    case_columns,
    clocks_used,
    implementation_column,
    metric_column,
    metric_names,
    value,
)
from qplug.report.document import EMPTY, Cell, Column, Table, filled, text_column
from qplug.results import BASELINE, Case, Report, Result

PEER = "bsr:kernel=torch"


@dataclass(frozen=True)
class CaseResults:
    """One case, with each variant's result for it."""

    case: Case
    results: Mapping[str, Result]

    def get(self, variant: str, metric: str) -> float | None:
        return value(self.results.get(variant), metric)


def rows_by_case(results: Iterable[Result]) -> list[CaseResults]:
    cases: dict[tuple[object, ...], tuple[Case, dict[str, Result]]] = {}
    for result in results:
        # A variant that failed as a whole has no case. The notes below the tables tell of it.
        if result.case:
            key = tuple(sorted(result.case.items()))
            cases.setdefault(key, (result.case, {}))[1][result.variant] = result
    return [CaseResults(*entry) for entry in cases.values()]


def compressed_variants(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(result.variant for result in results if result.variant != BASELINE))


def geomean(values: Iterable[float | None]) -> float | None:
    positive = [value for value in values if value is not None and value > 0]
    return geometric_mean(positive) if positive else None


def grid_tables(report: Report, *, wins_only: bool = False) -> list[Table]:
    """The cases, then the summaries. `wins_only` filters the first, and never the second."""
    rows = rows_by_case(report.results)
    variants = compressed_variants(report.results)
    clocks = clocks_used(report.results) or [EAGER]
    shown = select_wins(report) if wins_only else rows
    if report.kind == "linear":
        tables = [_long_table(shown)]
    else:
        tables = [_wide_table(shown, variants, clock, details=clock == clocks[0]) for clock in clocks]
    if rows:
        tables.append(_summary(rows, variants, with_means=report.kind == "matvec"))
    if report.kind == "bsr":
        tables.append(_break_even_table(rows, variants, clocks))
    return tables


def select_wins(report: Report) -> list[CaseResults]:
    """The cases in which the last variant beats the baseline."""
    variants, clocks = compressed_variants(report.results), clocks_used(report.results)
    if not variants or not clocks:
        return []
    return [row for row in rows_by_case(report.results) if _breaks_even([row], variants[-1], clocks[0])]


def _cell(amount: float | None, form: Callable[[float], str]) -> Cell:
    return EMPTY if amount is None else Cell(form(amount), amount)


def _microseconds(milliseconds: float) -> str:
    return number(1000 * milliseconds)


def _quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _long_table(rows: Sequence[CaseResults]) -> Table:
    """A line for each case and variant."""
    lines = [(row, variant) for row in rows for variant in row.results]
    results = [row.results[variant] for row, variant in lines]
    columns = [implementation_column(results)]
    for clock in CLOCKS:
        times = [_cell(value(result, clock.time), _microseconds) for result in results]
        columns.append(Column(f"{clock.name} µs", times, "speed"))
        columns.append(metric_column(clock.speedup, results, uncertainty=False))
    columns.extend(metric_column(name, results, uncertainty=False) for name in ("host_ratio", "tops"))
    columns.append(Column("bytes saved", [_bytes_saved(*line) for line in lines], "size"))
    extra = [name for name in metric_names(results) if name not in STYLES]
    columns.extend(metric_column(name, results) for name in ["rel_error", *extra])
    names = text_column("variant", (variant for _, variant in lines))
    return Table("", [*case_columns([row.case for row, _ in lines]), names], filled(columns))


def _bytes_saved(row: CaseResults, variant: str) -> Cell:
    share = _quotient(row.get(variant, "weight_bytes"), row.get(BASELINE, "weight_bytes"))
    return EMPTY if share is None or variant == BASELINE else Cell(f"{1 - share:.0%}", 1 - share)


def _wide_table(
    rows: Sequence[CaseResults], variants: Sequence[str], clock: Clock, *, details: bool
) -> Table:
    """A line for each case, with the variants side by side. Errors need be given with one clock only."""
    title = f"{clock.name.capitalize()} time in µs (and speed-up over the baseline)"
    names = {variant: variant for variant in [BASELINE, *variants]}
    if len(variants) == 2 and variants[0] == PEER:
        names = {BASELINE: "dense", PEER: "torch BSR", variants[1]: "ours"}
        title += f"; ours is {variants[1]}"
    results = {variant: [row.results.get(variant) for row in rows] for variant in names}
    columns = [
        Column(name, [_timing(result, clock) for result in results[variant]], "speed")
        for variant, name in names.items()
    ]
    for variant in variants:
        gains = [_cell(_gain_over_peer(row, variant, clock), ratio) for row in rows]
        columns.append(Column(f"{names[variant]} over torch", gains, "speed"))
    for variant in variants if details else ():
        errors = metric_column("rel_error", results[variant])
        columns.append(replace(errors, header=f"{names[variant]} error"))
        if len(_implementations(rows, variant)) > 1:
            ran = implementation_column(results[variant])
            columns.append(replace(ran, header=f"{names[variant]} ran", group="implementation"))
    return Table(title, case_columns([row.case for row in rows]), filled(columns))


def _timing(result: Result | None, clock: Clock) -> Cell:
    if result and result.status != "ok":
        return Cell(result.status)
    time, speedup = value(result, clock.time), value(result, clock.speedup)
    if time is None or speedup is None:
        return _cell(time, _microseconds)
    return Cell(f"{_microseconds(time)} ({ratio(speedup)})", time)


def _gain_over_peer(row: CaseResults, variant: str, clock: Clock) -> float | None:
    # Each speed-up is taken against a baseline timed alongside, so their ratio is free of drift.
    return (
        None if variant == PEER else _quotient(row.get(variant, clock.speedup), row.get(PEER, clock.speedup))
    )


def _implementations(rows: Sequence[CaseResults], variant: str) -> list[str]:
    results = [row.results[variant] for row in rows if variant in row.results]
    return list(dict.fromkeys(result.implementation for result in results if result.implementation))


def _summary(rows: Sequence[CaseResults], variants: Sequence[str], *, with_means: bool) -> Table:
    names = [BASELINE, *variants] if with_means else variants

    def column(
        header: str, metric: str, reduce: Callable[[list[float]], float | None], form: Callable[[float], str]
    ) -> Column:
        found = ([x for row in rows if (x := row.get(name, metric)) is not None] for name in names)
        return Column(header, [_cell(reduce(values) if values else None, form) for values in found])

    columns = [text_column("implementation", (", ".join(_implementations(rows, name)) for name in names))]
    for clock in CLOCKS:
        timed = [sum(row.get(name, clock.time) is not None for row in rows) for name in names]
        gains = [geomean(_gain_over_peer(row, name, clock) for row in rows) for name in names]
        figures = [
            Column(f"{clock.name} cases", [_share_of_cases(count, len(rows)) for count in timed]),
            *([column(f"{clock.name} mean µs", clock.time, fmean, _microseconds)] if with_means else []),
            column(f"{clock.name} geomean", clock.speedup, geomean, ratio),
            column(f"{clock.name} worst", clock.speedup, min, ratio),
            Column(f"{clock.name} geomean over torch", [_cell(gain, ratio) for gain in gains]),
        ]
        columns.extend(replace(figure, group=clock.name) for figure in figures)
    columns.append(column(f"{label('host_ratio')} geomean", "host_ratio", geomean, ratio))
    columns.append(column(f"worst {label('rel_error')}", "rel_error", max, number))
    return Table(f"Speed-ups over {len(rows)} cases", [text_column("variant", names)], filled(columns))


def _share_of_cases(count: int, total: int) -> Cell:
    """Says so where a geomean covers only some of the cases."""
    return Cell(f"only {count}", count) if 0 < count < total else EMPTY


def _breaks_even(rows: Sequence[CaseResults], variant: str, clock: Clock) -> bool:
    """Whether the geomean reaches the baseline. A layer that chose to run dense ties, and is no win."""
    if any(name.startswith("dense") for name in _implementations(rows, variant)):
        return False
    return (geomean(row.get(variant, clock.speedup) for row in rows) or 0) >= 1


def _break_even(rows: Sequence[CaseResults], variant: str, clock: Clock) -> Cell:
    """The lowest sparsity from which the variant is never slower again, by the geomean over token counts."""
    levels: dict[float, list[CaseResults]] = {}
    for row in rows:
        sparsity = row.case.get("sparsity")
        if isinstance(sparsity, int | float) and row.get(variant, clock.speedup) is not None:
            levels.setdefault(sparsity, []).append(row)
    lowest = Cell("never") if levels else EMPTY
    for level in sorted(levels, reverse=True):
        if not _breaks_even(levels[level], variant, clock):
            break
        lowest = Cell(percent(level), level)
    return lowest


def _break_even_table(rows: Sequence[CaseResults], variants: Sequence[str], clocks: Sequence[Clock]) -> Table:
    keys = ("size", "block")
    groups: dict[tuple[str | float | None, ...], list[CaseResults]] = {}
    for row in rows:
        groups.setdefault(tuple(map(row.case.get, keys)), []).append(row)
    columns = [
        Column(f"{variant} {clock.name}", [_break_even(group, variant, clock) for group in groups.values()])
        for clock in clocks
        for variant in variants
    ]
    return Table(
        "Break-even sparsity, among those tried",
        [Column(key, [case_cell(key, group[index]) for group in groups]) for index, key in enumerate(keys)],
        filled(columns),
    )
