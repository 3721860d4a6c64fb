"""Hands out the jobs of `bench`, and gives every cell a row whatever comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qplug.bench.grid import Bench, CellResult, Grid
from qplug.results import BASELINE, Result
from qplug.run.checks import check_layer_variants, settle_pools, wrong_call
from qplug.run.jobs import Facts, Prepare
from qplug.run.report_builder import ReportBuilder
from qplug.workers.dispatcher import Dispatcher, Task
from qplug.workers.interface import Pool

# The status that speaks for a whole grid is the first of these that any of its cells has.
_TELLING = ("failed", "ok", "skipped")


def run_grids(workers: Dispatcher, builder: ReportBuilder, jobs: Sequence[Bench]) -> None:
    grid = jobs[0].grid
    blocked = {job.variant: _check(workers, job) for job in jobs}
    workers.vet(lambda pool: [pool.locate(folder) for folder in grid.folders])
    settle_pools(workers, builder, list(blocked))
    runnable = [job for job in jobs if not blocked[job.variant]]
    workers.expect(lambda pool: {job.variant: Prepare(job.variant) for job in runnable})
    rows = _GridRows(grid, builder)
    for refusal in filter(None, blocked.values()):
        rows.finish(workers.pools[0], refusal.variant, refusal)
    shares = workers.shares(workers.by_card())
    workers.spread(rows.task(job, cards) for job in runnable for cards in shares)
    for pool in rows.pools:
        rows.fill(pool, Result(BASELINE, "skipped", "no variant ran this case"))


def _check(workers: Dispatcher, job: Bench) -> Result | None:
    """The row that every cell gets, if the variant cannot run."""
    spellings = dict.fromkeys([job.variant, *(cell.spell(job.variant) for cell in job.grid.cells)])
    candidate = check_layer_variants(workers, job.variant, spellings, "a benchmark")
    return None if candidate.status == "ok" else candidate.refusal()


class _GridRows:
    """Takes rows to the builder. `pools` are those that have any."""

    def __init__(self, grid: Grid, builder: ReportBuilder) -> None:
        self._grid = grid
        self._builder = builder
        self.pools: list[Pool] = []

    def task(self, job: Bench, cards: Sequence[str]) -> Task:
        def give_up(reason: str, pool: Pool) -> None:
            self.finish(pool, job.variant, Result(job.variant, "failed", reason))

        return Task(job.variant, lambda pool: self._run(pool, job), give_up, cards)

    def fill(self, pool: Pool, result: Result) -> None:
        """Give `result` to the cells in which its variant has no row yet."""
        for index, cell in enumerate(self._grid.cells):
            self._builder.add(replace(result, case=cell.case), index, pool.environment)

    def finish(self, pool: Pool, variant: str, rest: Result | None) -> None:
        self.pools.append(pool)
        if rest:
            self.fill(pool, rest)
        self._builder.write()
        rows = self._builder.rows_of(variant, pool.environment)
        pool.progress(variant, min(rows, key=lambda row: _TELLING.index(row.status)))

    def _run(self, pool: Pool, job: Bench) -> None:
        def listen(event: object) -> None:
            if isinstance(event, Facts):
                self._builder.learn(event)
            elif isinstance(event, CellResult):
                self._builder.add(event.result, event.cell, pool.environment)

        pool.expect({job.variant: Prepare(job.variant)})
        failure = pool.run(job.variant, replace(job, device=pool.device or job.device), listen)
        if failure and failure.usage:
            raise wrong_call(failure, pool)
        self.finish(pool, job.variant, Result(job.variant, "failed", failure.reason) if failure else None)
