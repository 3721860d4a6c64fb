"""Hands out the jobs of `bench`, and gives every cell a row whatever comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qplug.bench.grid import Bench, CellResult
from qplug.errors import UsageError
from qplug.results import BASELINE, Result
from qplug.run.checks import check_layer_variants
from qplug.run.jobs import Facts, Prepare
from qplug.run.report_builder import ReportBuilder
from qplug.workers.pool import WorkerPool

# The status that speaks for a whole grid is the first of these that any of its cells has.
_TELLING = ("failed", "ok", "skipped")


def run_grids(pool: WorkerPool, builder: ReportBuilder, jobs: Sequence[Bench]) -> None:
    cells = jobs[0].grid.cells
    blocked = {job.variant: _check(pool, job) for job in jobs}
    pool.expect({job.variant: Prepare(job.variant) for job in jobs if not blocked[job.variant]})
    for job in jobs:
        if refusal := blocked[job.variant] or _run(pool, builder, job):
            for index, cell in enumerate(cells):
                builder.add(replace(refusal, case=cell.case), index)
        builder.write()
        rows = [row for row in builder.report().results if row.variant == job.variant]
        pool.progress(job.variant, min(rows, key=lambda row: _TELLING.index(row.status)))
    for index, cell in enumerate(cells):
        builder.add(Result(BASELINE, "skipped", "no variant ran this case", case=cell.case), index)


def _check(pool: WorkerPool, job: Bench) -> Result | None:
    """The row that every cell gets, if the variant cannot run."""
    spellings = dict.fromkeys([job.variant, *(cell.spell(job.variant) for cell in job.grid.cells)])
    candidate = check_layer_variants(pool, job.variant, spellings, "a benchmark")
    return None if candidate.status == "ok" else candidate.refusal()


def _run(pool: WorkerPool, builder: ReportBuilder, job: Bench) -> Result | None:
    """The row for the cells that the worker did not get to."""

    def listen(event: object) -> None:
        if isinstance(event, Facts):
            builder.learn(event)
        elif isinstance(event, CellResult):
            builder.add(event.result, event.cell)

    failure = pool.run(job.variant, job, listen)
    if failure and failure.usage:
        raise UsageError(failure.reason)
    return None if failure is None else Result(job.variant, "failed", failure.reason)
