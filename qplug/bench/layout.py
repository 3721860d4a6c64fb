"""The sections of a grid's report."""

from __future__ import annotations

from collections.abc import Iterator

from qplug.bench.heat_maps import heat_maps
from qplug.bench.tables import compressed_variants, geomean, grid_tables, rows_by_case, select_wins
from qplug.measure.metrics import ratio
from qplug.report.columns import clocks_used
from qplug.report.document import Award, Table
from qplug.report.layout import Figures, Layout
from qplug.results import Result


class GridLayout(Layout):
    def subject(self) -> str:
        return f"bench {self.report.kind}"

    def tables(self, wins_only: bool) -> list[Table]:
        return grid_tables(self.report, wins_only=wins_only)

    def wins(self) -> list[Result]:
        return [result for row in select_wins(self.report) for result in row.results.values()]

    def figures(self) -> tuple[Figures, Figures]:
        return {"Heat maps": heat_maps(self.report)}, {}

    def awards(self) -> Iterator[Award]:
        rows = rows_by_case(self.report.results)
        for clock in clocks_used(self.report.results):
            speedups = {
                variant: [speedup for row in rows if (speedup := row.get(variant, clock.speedup))]
                for variant in compressed_variants(self.report.results)
            }
            means = {variant: mean for variant in speedups if (mean := geomean(speedups[variant]))}
            if means:
                best = max(means, key=means.__getitem__)
                cells = speedups[best]
                facts = (
                    f"{ratio(means[best])} the baseline's speed, by geomean",
                    f"from {ratio(min(cells))} to {ratio(max(cells))}",
                    f"faster in {sum(speedup > 1 for speedup in cells)} of {len(cells)} cases",
                )
                caveats = ["no variant beats the baseline overall"] if means[best] < 1 else []
                yield Award(f"Fastest ({clock.name})", best, facts, caveats)
