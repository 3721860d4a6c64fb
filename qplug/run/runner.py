"""Hands out the jobs of `run`, `quantize` and `bench`, and turns whatever comes back into rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qplug.errors import UsageError
from qplug.registry import METRICS, MODELS
from qplug.results import BASELINE, Result
from qplug.run.checks import check_layer_variants, loadable_plugins
from qplug.run.crew import Crew
from qplug.run.events import CellResult, Facts, Failure, Job
from qplug.run.inspection import Candidate, with_references
from qplug.run.jobs import Bench, Measure, ModelSpec, Prepare, Quantize
from qplug.run.ledger import Ledger

# The status that speaks for a whole grid is the first of these that any of its cells has.
_TELLING = ("failed", "ok", "skipped")


class Runner:
    """Rows go to the ledger as they are finished. Only a wrong call raises."""

    def __init__(self, crew: Crew, ledger: Ledger) -> None:
        self._crew = crew
        self._ledger = ledger
        self._fingerprint: Mapping[str, int] | None = None

    def compare(
        self, model: ModelSpec, candidates: Sequence[Candidate], repeats: int | None, reload: bool
    ) -> None:
        """The baseline's row, then each candidate's."""
        candidates = with_references(candidates)
        runnable = [candidate for candidate in candidates if candidate.status == "ok"]
        model = replace(model, plugins=loadable_plugins(self._crew, MODELS, self._ledger))
        metrics = loadable_plugins(self._crew, METRICS, self._ledger)
        job = Measure(model, None, metrics, repeats, reload, str(self._crew.scratch))
        self._crew.expect({candidate.name: _preparation(candidate, model) for candidate in runnable})

        has_model = True
        if not candidates or any(candidate.needs_model for candidate in candidates):
            timed = not candidates or not all(candidate.exports for candidate in candidates)
            job, baseline = self._baseline(replace(job, timed=timed))
            has_model = baseline.status == "ok"
        for candidate in candidates:
            if candidate.status != "ok":
                self._finish(candidate.refusal())
            elif candidate.needs_model and not has_model:
                self._finish(Result(candidate.name, "skipped", "the baseline failed"))
            else:
                products = Path(model.settings.out or self._crew.scratch, "exports")
                destination = str(products / self._crew.slug(candidate.name))
                job = replace(
                    job, candidate=candidate, fingerprint=self._fingerprint, destination=destination
                )
                self._finish(self._row(candidate.name, job)[0])

    def quantize(self, model: ModelSpec, candidate: Candidate, out: Path, offload: bool) -> None:
        if candidate.status != "ok":
            self._finish(candidate.refusal())
            return
        model = replace(model, plugins=loadable_plugins(self._crew, MODELS, self._ledger))
        self._crew.expect({candidate.name: _preparation(candidate, model)})
        job = Quantize(model, candidate, str(out), str(self._crew.scratch), offload)
        result, failure = self._row(candidate.name, job)
        if failure and failure.usage:
            raise UsageError(failure.reason)
        self._finish(result)

    def bench(self, jobs: Sequence[Bench]) -> None:
        """Each job's grid, with a row for every cell whatever happens."""
        cells = jobs[0].grid.cells
        blocked = {job.variant: self._check_grid(job) for job in jobs}
        self._crew.expect({job.variant: Prepare(job.variant) for job in jobs if not blocked[job.variant]})
        for job in jobs:
            refusal = blocked[job.variant] or self._grid(job)
            if refusal:
                for index, cell in enumerate(cells):
                    self._ledger.add(replace(refusal, case=cell.case), index)
            self._ledger.write()
            rows = [row for row in self._ledger.report().results if row.variant == job.variant]
            self._crew.progress(job.variant, min(rows, key=lambda row: _TELLING.index(row.status)))
        for index, cell in enumerate(cells):
            self._ledger.add(Result(BASELINE, "skipped", "no variant ran this case", case=cell.case), index)

    def _baseline(self, job: Measure) -> tuple[Measure, Result]:
        """The row, and the job without the metric plugins that brought its worker down."""
        while True:
            self._crew.expect({BASELINE: Prepare(model=job.model)})
            result, failure = self._row(BASELINE, job)
            if failure and failure.usage:
                raise UsageError(failure.reason)
            # No backend has run in this worker, so the fault is the plugin's own.
            culprit = failure and failure.stage and failure.stage.metric
            if not (failure and culprit):
                self._finish(result)
                return job, result
            self._ledger.warn(f"left out {culprit!r} of {METRICS}: {failure.reason}")
            job = replace(job, metrics=tuple(name for name in job.metrics if name != culprit))

    def _row(self, name: str, job: Job) -> tuple[Result, Failure | None]:
        """A worker sends its row as soon as it is good, and again with each figure that it could add."""
        drafts: list[Result] = []

        def listen(event: object) -> None:
            if isinstance(event, Facts):
                self._ledger.learn(event)
                self._fingerprint = event.fingerprint or self._fingerprint
            elif isinstance(event, Result):
                drafts.append(event)

        failure = self._crew.run(name, job, listen)
        if failure is None:
            return drafts[-1], None
        if not drafts:
            return Result(name, "failed", failure.reason), failure
        warning = f"some figures are missing: {failure.reason}"
        return replace(drafts[-1], warnings=(*drafts[-1].warnings, warning)), None

    def _check_grid(self, job: Bench) -> Result | None:
        """The row that every cell gets, if the variant cannot run."""
        spellings = dict.fromkeys([job.variant, *(cell.spell(job.variant) for cell in job.grid.cells)])
        candidate = check_layer_variants(self._crew, job.variant, spellings, "a benchmark")
        return None if candidate.status == "ok" else candidate.refusal()

    def _grid(self, job: Bench) -> Result | None:
        """The row for the cells that the worker did not get to."""

        def listen(event: object) -> None:
            if isinstance(event, Facts):
                self._ledger.learn(event)
            elif isinstance(event, CellResult):
                self._ledger.add(event.result, event.cell)

        failure = self._crew.run(job.variant, job, listen)
        if failure and failure.usage:
            raise UsageError(failure.reason)
        return None if failure is None else Result(job.variant, "failed", failure.reason)

    def _finish(self, result: Result) -> None:
        self._ledger.add(result)
        self._ledger.write()
        self._crew.progress(result.variant, result)


def _preparation(candidate: Candidate, model: ModelSpec) -> Prepare:
    return Prepare(None if candidate.recipe else candidate.name, model if candidate.needs_model else None)
