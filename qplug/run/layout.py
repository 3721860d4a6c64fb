"""The sections of a model's report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from qplug.measure.judge import deciding_quality
from qplug.measure.metrics import EAGER, LABELLED, STYLES
from qplug.report.columns import (
    case_columns,
    implementation_column,
    layers_column,
    metric_column,
    metric_names,
)
from qplug.report.document import Advice, Column, Table, filled, text_column
from qplug.report.layout import Figures, Layout
from qplug.results import BASELINE, Result
from qplug.run.ranking import CLOCKS_IN_ORDER, size_metric
from qplug.run.recommending import caution, recommend
from qplug.run.tradeoff_charts import tradeoff_charts
from qplug.runtime import TORCH

_PAGE_TABLES = {"speed": "Speed", "quality": "Quality", "other": "Other figures", "size": "Size and loading"}


class RunLayout(Layout):
    def subject(self) -> str:
        return str(self.report.workload.get("model", "qplug run"))

    def tables(self, wins_only: bool) -> list[Table]:
        return [Table("", self._keys(), _all_columns(self.report.results))]

    def page_tables(self) -> list[Table]:
        columns = _all_columns(self.report.results)
        return [
            Table(title, self._keys(), own)
            for group, title in _PAGE_TABLES.items()
            if (own := [column for column in columns if column.group == group])
        ]

    def brief_table(self) -> Table | None:
        results = self.report.results
        # `qplug quantize` compares nothing, and all of its few figures matter.
        if not any(result.variant == BASELINE for result in results):
            return None
        names, spare = _deciding_metrics(results)
        columns = [metric_column(name, results, uncertainty=_shows_doubt(name)) for name in names]
        headers = [columns[names.index(name)].header for name in spare if name in names]
        return Table("", self._keys(), filled([implementation_column(results), *columns]), headers)

    def answer(self) -> list[Advice]:
        """Each shape gets its own verdict. A caution that holds for all of them is given once."""
        verdicts, cautions = [], defaultdict(list)
        shapes = self._by_shape()
        for shape, results in shapes.items():
            start = f"At {shape}: " if shape else ""
            verdicts += [
                replace(advice, text=start + advice.text, case=results[0].case)
                for advice in recommend(results, self.report.workload)
            ]
            for text in caution(results, self.report.workload):
                cautions[text].append(Advice(start + text, case=results[0].case))
        for text, lines in cautions.items():
            verdicts += [Advice(text)] if len(lines) == len(shapes) else lines
        if len(shapes) > 1 and any(advice.command for advice in verdicts):
            verdicts.append(
                Advice(f"Each variant was compressed once, at {next(iter(shapes))}, as its command says.")
            )
        return verdicts

    def figures(self) -> tuple[Figures, Figures]:
        return {}, {
            f"Quality against cost{f', at {shape}' if shape else ''}": tradeoff_charts(results)
            for shape, results in self._by_shape().items()
        }

    def _keys(self) -> list[Column]:
        results = self.report.results
        shapes = case_columns([result.case or {} for result in results])
        if any(result.runtime != TORCH for result in results):
            shapes.append(text_column("runtime", (result.runtime for result in results)))
        return [*shapes, text_column("variant", (result.variant for result in results))]

    def _by_shape(self) -> dict[str, list[Result]]:
        """By a name such as "batch 32, seq_len 128", which is empty where there is one shape."""
        groups: dict[str, list[Result]] = {}
        for result in self.report.results:
            name = ", ".join(f"{key} {size}" for key, size in (result.case or {}).items())
            groups.setdefault(name, []).append(result)
        return groups


def _all_columns(results: Sequence[Result]) -> list[Column]:
    names = metric_names(results)
    # The minimum earns its width only in a table of exported models, which have no second clock.
    if "disk_ratio" not in names:
        names = [name for name in names if name != "latency_min_ms"]
    metrics = [metric_column(name, results) for name in names]
    speed = [column for column in metrics if column.group == "speed"]
    rest = [column for column in metrics if column.group != "speed"]
    return filled([implementation_column(results), *speed, layers_column(results), *rest])


def _deciding_metrics(results: Sequence[Result]) -> tuple[list[str], list[str]]:
    """The brief table's metrics, and those of them that may go for want of room, the least useful first."""
    present = metric_names(results)
    main = next((clock for clock in CLOCKS_IN_ORDER if clock.time in present), EAGER)
    quality = [metric.name for result in results for metric in deciding_quality(result)]
    needed = [main.time, main.baseline_time, main.speedup, size_metric(results), *quality]
    needed += [f"{name}_change" for name in LABELLED]
    spare = [
        "coverage",
        "perplexity",
        # Those of plugins.
        *(name for name in reversed(present) if name.partition(":")[0] not in STYLES),
        *(clock.speedup for clock in reversed(CLOCKS_IN_ORDER) if clock is not main),
        "disk_ratio",
        *(
            ["peak_memory_bytes", "prompt_tokens_per_s", "decode_tokens_per_s"]
            if "prompt_tokens_per_s" in present
            else []
        ),
        "graphed_tokens_per_s",
        "output_match",
        *LABELLED,
    ]
    return [name for name in present if name in {*needed, *spare}], spare


def _shows_doubt(name: str) -> bool:
    """The answer gives the intervals of the quality, for which the table has no room."""
    return name not in STYLES or STYLES[name].group == "speed"
