"""The sections of a model's report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qplug.report.columns import implementation_column, layers_column, metric_column, metric_names
from qplug.report.document import Award, Table, filled, text_column
from qplug.report.layout import Figures, Layout
from qplug.results import Result
from qplug.run.awards import run_awards
from qplug.run.tradeoff_charts import tradeoff_charts


class RunLayout(Layout):
    def subject(self) -> str:
        return str(self.report.workload.get("model", "qplug run"))

    def tables(self, wins_only: bool) -> list[Table]:
        return [_run_table(self.report.results)]

    def awards(self) -> Iterator[Award]:
        return run_awards([result for result in self.report.results if result.status == "ok"])

    def figures(self) -> tuple[Figures, Figures]:
        return {}, {"Quality against cost": tradeoff_charts(self.report.results)}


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
