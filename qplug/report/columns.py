"""The columns that several tables share. A `None` among the results gives an empty cell."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from qplug.measure.metrics import DEVICE, EAGER, STYLES, Clock, percent, show, style
from qplug.report.document import EMPTY, Cell, Column, text_column
from qplug.results import Case, Result
from qplug.runtime import row_name

_CASE_HEADERS = {"k": "K", "n": "N", "m": "M", "seq_len": "seq"}
_FRACTIONS = ("sparsity", "outliers")


def value(result: Result | None, name: str) -> float | None:
    """A metric's value, if the row ran and has it."""
    metric = result.metrics.get(name) if result and result.status == "ok" else None
    return metric.value if metric else None


def name_of(result: Result) -> str:
    """Name a row in words, by its variant and its runtime."""
    return row_name(result.variant, result.runtime)


def metric_names(results: Iterable[Result]) -> list[str]:
    """The metrics that any result has: the built-in ones in their order, then plugins'."""
    present = dict.fromkeys(name for result in results for name in result.metrics)
    return [name for name in STYLES if name in present] + [name for name in present if name not in STYLES]


def metric_column(name: str, results: Sequence[Result | None], *, uncertainty: bool = True) -> Column:
    metrics = [result.metrics.get(name) if result else None for result in results]
    cells = [
        Cell(show(metric, uncertainty=uncertainty), metric.value) if metric else EMPTY for metric in metrics
    ]
    appearance = style(name, next((metric.unit for metric in metrics if metric), ""))
    return Column(appearance.label, cells, appearance.group)


def implementation_column(results: Sequence[Result | None]) -> Column:
    """What ran, or that nothing did."""
    texts = (
        None if result is None else result.implementation if result.status == "ok" else result.status
        for result in results
    )
    return text_column("implementation", texts, "speed")


def layers_column(results: Sequence[Result]) -> Column:
    cells = [
        Cell(f"{layers.quantized}/{layers.quantized + sum(layers.skipped.values())}", layers.quantized)
        if (layers := result.layers)
        else EMPTY
        for result in results
    ]
    return Column("layers quantized", cells, "size")


def case_keys(cases: Iterable[Case]) -> list[str]:
    return list(dict.fromkeys(key for case in cases for key in case))


def case_header(key: str) -> str:
    return _CASE_HEADERS.get(key, key)


def case_cell(key: str, setting: str | float | None) -> Cell:
    if setting is None:
        return EMPTY
    if isinstance(setting, str):
        return Cell(setting)
    return Cell(percent(setting) if key in _FRACTIONS else str(setting), setting)


def case_columns(cases: Sequence[Case]) -> list[Column]:
    return [
        Column(case_header(key), [case_cell(key, case.get(key)) for case in cases])
        for key in case_keys(cases)
    ]


def clocks_used(results: Sequence[Result]) -> list[Clock]:
    """Device time first, where there is any: it is the clock that shows what a kernel can do."""
    return [clock for clock in (DEVICE, EAGER) if any(clock.time in result.metrics for result in results)]
