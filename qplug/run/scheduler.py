"""Hands out the jobs of `run` and `quantize`, and turns whatever comes back into rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qplug.errors import UsageError
from qplug.registry import METRICS, MODELS
from qplug.results import BASELINE, Result
from qplug.run.checks import loadable_plugins
from qplug.run.inspection import Candidate, with_references
from qplug.run.jobs import Facts, Measure, ModelSpec, Prepare, Quantize
from qplug.run.report_builder import ReportBuilder
from qplug.workers.events import Failure
from qplug.workers.pool import WorkerPool


class RowScheduler:
    """Rows go to the builder as they are finished. Only a wrong call raises."""

    def __init__(self, pool: WorkerPool, builder: ReportBuilder) -> None:
        self._pool = pool
        self._builder = builder
        self._fingerprint: Mapping[str, int] | None = None

    def compare(
        self, model: ModelSpec, candidates: Sequence[Candidate], repeats: int | None, reload: bool
    ) -> None:
        """The baseline's row, then each candidate's."""
        candidates = with_references(candidates)
        runnable = [candidate for candidate in candidates if candidate.status == "ok"]
        model = replace(model, plugins=loadable_plugins(self._pool, MODELS, self._builder))
        metrics = loadable_plugins(self._pool, METRICS, self._builder)
        job = Measure(model, None, metrics, repeats, reload, str(self._pool.scratch))
        self._pool.expect({candidate.name: _preparation(candidate, model) for candidate in runnable})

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
                products = Path(model.settings.out or self._pool.scratch, "exports")
                destination = str(products / self._pool.slug(candidate.name))
                job = replace(
                    job, candidate=candidate, fingerprint=self._fingerprint, destination=destination
                )
                self._finish(self._row(candidate.name, job)[0])

    def quantize(
        self, model: ModelSpec, candidate: Candidate, out: Path, offload: bool, format: str | None
    ) -> None:
        if candidate.status != "ok":
            self._finish(candidate.refusal())
            return
        model = replace(model, plugins=loadable_plugins(self._pool, MODELS, self._builder))
        self._pool.expect({candidate.name: _preparation(candidate, model)})
        job = Quantize(model, candidate, str(out), str(self._pool.scratch), offload, format)
        result, failure = self._row(candidate.name, job)
        if failure and failure.usage:
            raise UsageError(failure.reason)
        self._finish(result)

    def _baseline(self, job: Measure) -> tuple[Measure, Result]:
        """The row, and the job without the metric plugins that brought its worker down."""
        while True:
            self._pool.expect({BASELINE: Prepare(model=job.model)})
            result, failure = self._row(BASELINE, job)
            if failure and failure.usage:
                raise UsageError(failure.reason)
            # No backend has run in this worker, so the fault is the plugin's own.
            culprit = failure and failure.stage and failure.stage.metric
            if not (failure and culprit):
                self._finish(result)
                return job, result
            self._builder.warn(f"left out {culprit!r} of {METRICS}: {failure.reason}")
            job = replace(job, metrics=tuple(name for name in job.metrics if name != culprit))

    def _row(self, name: str, job: object) -> tuple[Result, Failure | None]:
        """A worker sends its row as soon as it is good, and again with each figure that it could add."""
        drafts: list[Result] = []

        def listen(event: object) -> None:
            if isinstance(event, Facts):
                self._builder.learn(event)
                self._fingerprint = event.fingerprint or self._fingerprint
            elif isinstance(event, Result):
                drafts.append(event)

        failure = self._pool.run(name, job, listen)
        if failure is None:
            return drafts[-1], None
        if not drafts:
            return Result(name, "failed", failure.reason), failure
        warning = f"some figures are missing: {failure.reason}"
        return replace(drafts[-1], warnings=(*drafts[-1].warnings, warning)), None

    def _finish(self, result: Result) -> None:
        self._builder.add(result)
        self._builder.write()
        self._pool.progress(result.variant, result)


def _preparation(candidate: Candidate, model: ModelSpec) -> Prepare:
    return Prepare(None if candidate.recipe else candidate.name, model if candidate.needs_model else None)
