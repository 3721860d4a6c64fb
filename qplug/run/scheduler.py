"""Hands out the jobs of `run` and `quantize`, and turns whatever comes back into rows."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qplug.errors import UsageError
from qplug.registry import METRICS, MODELS
from qplug.results import BASELINE, Case, Result
from qplug.run.calibration_use import ignoring_calibration, without_calibration
from qplug.run.checks import check_flags_for_exports, check_model, loadable_plugins, settle_pools, wrong_call
from qplug.run.command import quantize_command
from qplug.run.inspection import AS_IT_IS, Candidate, with_references
from qplug.run.jobs import Facts, Measure, ModelSpec, NextShape, Prepare, Quantize
from qplug.run.report_builder import ReportBuilder
from qplug.run.travel import candidate_for, model_for
from qplug.workers.dispatcher import Dispatcher, Task
from qplug.workers.events import Failure
from qplug.workers.interface import Pool

_NO_BASELINE = "the baseline failed"
_FIRST_SHAPE_ONLY = "exported models are measured at the first shape only"


class RowScheduler:
    """Rows go to the builder as they are finished. Only a wrong call raises."""

    def __init__(self, workers: Dispatcher, builder: ReportBuilder, shapes: Sequence[Case] = ()) -> None:
        """With `shapes`, each variant gets a row for each of them."""
        self._workers = workers
        self._builder = builder
        self._shapes = tuple(shapes)
        # By card, since unlike cards draw unlike random weights.
        self._facts: dict[str, Facts] = {}
        self._proven: dict[str, Measure] = {}
        self._finished: set[tuple[str, str]] = set()
        self._uncalibrated: set[str] = set()

    def compare(
        self, model: ModelSpec, candidates: Sequence[Candidate], repeats: int | None, reload: bool
    ) -> None:
        """A baseline's row for each kind of device, and then the candidates' side by side."""
        workers = self._workers
        candidates = with_references(candidates)
        runnable = [candidate for candidate in candidates if candidate.status == "ok"]
        needs_model = not candidates or any(candidate.needs_model for candidate in candidates)
        check_flags_for_exports(model, candidates)
        self._uncalibrated = ignoring_calibration(workers, model, candidates)
        model = replace(model, plugins=loadable_plugins(workers, MODELS, self._builder))
        metrics = loadable_plugins(workers, METRICS, self._builder)
        if needs_model:
            check_model(workers, model)
        settle_pools(workers, self._builder, [candidate.name for candidate in candidates])
        job = Measure(model, None, metrics, repeats, reload, scratch="", shapes=self._shapes)
        workers.expect(lambda pool: {each.name: _preparation(pool, each, model) for each in runnable})

        if needs_model:
            timed = not candidates or not all(candidate.exports for candidate in candidates)
            work = functools.partial(self._baseline, job if timed else replace(job, timed=False, shapes=()))
            give_up = functools.partial(self._give_up, [BASELINE], None)
            workers.spread(Task(BASELINE, work, give_up, [card]) for card in workers.by_card())
        for candidate in candidates:
            if candidate.status != "ok":
                self._finish([candidate.refusal()], workers.pools[0])
        # Exports are compared with their references through the files that those leave in `scratch`.
        exports = [candidate for candidate in runnable if candidate.exports]
        groups = [[candidate] for candidate in runnable if not candidate.exports] + [exports] * bool(exports)
        cards = workers.by_card() if workers.each_device else self._proven or workers.by_card()
        workers.spread(self._task(job, group, share) for group in groups for share in workers.shares(cards))

    def quantize(
        self, model: ModelSpec, candidate: Candidate, out: Path, offload: bool, format: str | None
    ) -> None:
        (pool,) = self._workers.pools
        if candidate.status != "ok":
            self._finish([candidate.refusal()], pool)
            return
        ignoring_calibration(self._workers, model, [candidate])
        model = replace(model, plugins=loadable_plugins(self._workers, MODELS, self._builder))
        pool.expect({candidate.name: _preparation(pool, candidate, model)})
        job = Quantize(model, candidate, str(out), str(pool.scratch), offload, format)
        results, failure = self._rows(pool, candidate.name, job)
        if failure and failure.usage:
            raise UsageError(failure.reason)
        self._finish(results, pool)

    def _baseline(self, job: Measure, pool: Pool) -> None:
        """Keeps the job for the card's variants, without the metric plugins that brought its worker down."""
        while True:
            placed = _job_for(pool, job)
            pool.expect({BASELINE: Prepare(model=placed.model)})
            results, failure = self._rows(pool, BASELINE, placed, job.shapes)
            if failure and failure.usage:
                raise wrong_call(failure, pool)
            # No backend has run in this worker, so the fault is the plugin's own.
            culprit = failure and failure.stage and failure.stage.metric
            if not (failure and culprit):
                break
            self._builder.warn(f"left out {culprit!r} of {METRICS}: {failure.reason}")
            job = replace(job, metrics=tuple(name for name in job.metrics if name != culprit))
        if results[0].status == "ok":
            shapes = tuple(result.case for result in results if result.case and result.status == "ok")
            self._proven[pool.card] = replace(
                job, fingerprint=self._facts[pool.card].fingerprint, shapes=shapes
            )
        self._finish(results, pool)

    def _task(self, job: Measure, group: Sequence[Candidate], cards: Sequence[str]) -> Task:
        """A group's rows, one after another in one pool."""
        names = [candidate.name for candidate in group]

        def work(pool: Pool) -> None:
            for candidate in group:
                self._finish(self._variant(job, candidate, pool), pool)

        return Task(", ".join(names), work, functools.partial(self._give_up, names, cards), cards)

    def _variant(self, job: Measure, candidate: Candidate, pool: Pool) -> list[Result]:
        if candidate.needs_model and pool.card not in self._proven:
            return [Result(candidate.name, "skipped", _NO_BASELINE)]
        product = Path("exports", pool.slug(candidate.name))
        pool.expect({candidate.name: _preparation(pool, candidate, job.model)})
        proven = self._proven.get(pool.card, job)
        placed = replace(
            _job_for(pool, proven),
            candidate=candidate_for(pool, candidate),
            destination=str((pool.products or pool.scratch) / product),
            shapes=() if candidate.exports else proven.shapes,
        )

        def measure() -> list[Result]:
            return self._rows(pool, candidate.name, placed, placed.shapes)[0]

        results = _replacing(pool.out / product, measure) if candidate.exports and pool.out else measure()
        if not candidate.needs_model:
            return results
        facts = self._facts[pool.card]
        model = without_calibration(job.model) if candidate.name in self._uncalibrated else job.model
        command = quantize_command(model, candidate, facts.cast, facts.measuring_flags)
        return [replace(result, command=command) if result.status == "ok" else result for result in results]

    def _rows(
        self, pool: Pool, name: str, job: object, shapes: Sequence[Case] = ()
    ) -> tuple[list[Result], Failure | None]:
        """One for each shape, and the failure if it left no row at all.

        A worker sends a row as soon as it is good, and again with each figure that it could add.
        """
        drafts: dict[int, Result] = {}
        current = 0

        def listen(event: object) -> None:
            nonlocal current
            if isinstance(event, Facts):
                self._builder.learn(event)
                self._facts[pool.card] = event
            elif isinstance(event, NextShape):
                current = event.index
            elif isinstance(event, Result):
                drafts[current] = event

        failure = pool.run(name, job, listen)
        if failure and (draft := drafts.get(current)):
            warning = f"some figures are missing: {failure.reason}"
            drafts[current] = replace(draft, warnings=(*draft.warnings, warning))
        lost = Result(name, "failed", failure.reason if failure else None)
        results = [replace(drafts.get(index, lost), case=case) for index, case in enumerate(shapes or [None])]
        return results, None if drafts else failure

    def _give_up(self, names: Sequence[str], cards: Sequence[str] | None, reason: str, pool: Pool) -> None:
        for name in names:
            if not any((card, name) in self._finished for card in cards or [pool.card]):
                self._finish([Result(name, "failed", reason)], pool)

    def _finish(self, results: Sequence[Result], pool: Pool) -> None:
        """A variant's rows. Each shape that they leave out gets one that says why."""
        first = results[0]
        reason = _NO_BASELINE if first.case else _FIRST_SHAPE_ONLY
        unmeasured = Result(first.variant, "skipped", reason) if first.status == "ok" else first
        for index, shape in enumerate(self._shapes or [None]):
            own = (result for result in results if result.case == shape)
            result = next(own, first if index == 0 else unmeasured)
            self._builder.add(replace(result, case=shape), index, pool.environment)
        self._finished.add((pool.card, first.variant))
        self._builder.write()
        pool.progress(first.variant, first)


def _replacing(product: Path, export: Callable[[], list[Result]]) -> list[Result]:
    """Keep an earlier run's product aside while `export` runs, and put it back unless that succeeds."""
    # No row's file name has a tilde. If this one exists, a run was killed and left `product` unfinished.
    earlier = product.with_name(f"{product.name}~")
    if product.exists() and not earlier.exists():
        product.rename(earlier)
    shutil.rmtree(product, ignore_errors=True)
    results: list[Result] = []
    try:
        results = export()
    finally:
        if results and results[0].status == "ok":
            shutil.rmtree(earlier, ignore_errors=True)
        elif earlier.exists():
            shutil.rmtree(product, ignore_errors=True)
            earlier.rename(product)
    return results


def _job_for(pool: Pool, job: Measure) -> Measure:
    return replace(job, model=model_for(pool, job.model), scratch=str(pool.scratch))


def _preparation(pool: Pool, candidate: Candidate, model: ModelSpec) -> Prepare:
    variant = None if candidate.recipe or candidate == AS_IT_IS else candidate.name
    return Prepare(variant, model_for(pool, model) if candidate.needs_model else None)
