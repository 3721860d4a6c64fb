"""Hands out the jobs of `run` and `quantize`, and turns whatever comes back into rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qplug.errors import UsageError
from qplug.registry import METRICS, MODELS
from qplug.results import BASELINE, Case, Result
from qplug.run.calibration_use import ignoring_calibration
from qplug.run.checks import (
    check_flags_for_exports,
    check_model,
    check_variant,
    loadable_plugins,
    settle_pools,
    wrong_call,
)
from qplug.run.inspection import AS_IT_IS, Candidate
from qplug.run.jobs import Facts, Measure, ModelSpec, NextShape, Prepare, Quantize, RoundExperts
from qplug.run.lineup import CHOSEN, Lineup
from qplug.run.products import replacing
from qplug.run.report_builder import ReportBuilder
from qplug.run.row_making import Making
from qplug.run.travel import candidate_for, given_for, model_for
from qplug.runtime import TORCH, row_name
from qplug.workers.dispatcher import Dispatcher, Task
from qplug.workers.errands import Errand, running_errands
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
        # The cards and runtimes in which the float model did not run.
        self._without_baseline: set[tuple[str, str]] = set()

    def compare(self, model: ModelSpec, lineup: Lineup, repeats: int | None, reload: bool) -> None:
        """Measure the baselines on each kind of device, and then the other rows side by side."""
        workers = self._workers
        inspect = functools.cache(functools.partial(check_variant, workers))
        rows = lineup.rows(None, inspect)
        given = [] if lineup.against else lineup.variants or []
        check_flags_for_exports(model, given)
        needs_model = bool(lineup.names) and (not given or any(each.needs_model for each in rows))
        if lineup.variants is not None:
            self._uncalibrated = ignoring_calibration(workers, model, lineup.variants)
        model = replace(model, plugins=loadable_plugins(workers, MODELS, self._builder))
        metrics = loadable_plugins(workers, METRICS, self._builder)
        if needs_model:
            check_model(workers, model)
        settle_pools(workers, self._builder, [each.label for each in rows])
        job = Measure(model, None, metrics, repeats, reload, scratch="", shapes=self._shapes)
        needs_makeup = lineup.in_torch and lineup.variants is None
        job = replace(job, runtimes=lineup.runtimes, in_torch=lineup.in_torch, needs_makeup=needs_makeup)
        workers.expect(functools.partial(_preparations, rows, model))

        if needs_model:
            timed = lineup.in_torch and not (given and all(each.exports for each in given))
            first = job if timed else replace(job, timed=False, shapes=())
            work = functools.partial(self._baseline, first, lineup.against)
            give_up = functools.partial(self._give_up, [Candidate(BASELINE)], None)
            workers.spread(Task(BASELINE, work, give_up, [card]) for card in workers.by_card())
        if facts := next((self._facts[card] for card in self._proven), None):
            rows = lineup.rows(facts, inspect)
            self._builder.order(each.label for each in rows)
            workers.expect(functools.partial(_preparations, rows, model))
            if lineup.variants is None:
                self._note_chosen(model, facts, rows)
        self._measure_rows(job, rows)

    def quantize(
        self,
        model: ModelSpec,
        candidate: Candidate,
        out: Path,
        offload: bool,
        format: str | None,
        helpers: Sequence[Pool],
    ) -> None:
        """`helpers` round some of the experts."""
        (pool,) = self._workers.pools
        if candidate.status != "ok":
            self._finish([candidate.refusal()], pool)
            return
        model = replace(model, device=pool.device or model.device)
        ignoring_calibration(self._workers, model, [candidate])
        model = replace(model, plugins=loadable_plugins(self._workers, MODELS, self._builder))
        pool.expect(_preparations([candidate], model, pool))
        job = Quantize(model, candidate, str(out), str(pool.scratch), offload, format, len(helpers))
        with running_errands(helpers, _rounding, self._workers.warn) as hand_out:
            results, failure = self._rows(pool, candidate, job, hand_out=hand_out)
        if failure and failure.usage:
            raise UsageError(failure.reason)
        self._finish(results, pool)

    def _note_chosen(self, model: ModelSpec, facts: Facts, rows: Sequence[Candidate]) -> None:
        chosen = [each for each in rows if not (each.is_baseline or each.is_given)]
        self._uncalibrated = ignoring_calibration(self._workers, model, chosen)
        names = dict.fromkeys(each.name for each in chosen)
        self._builder.learn(replace(facts, workload={CHOSEN: ",".join(names)}))

    def _measure_rows(self, job: Measure, rows: Sequence[Candidate]) -> None:
        workers = self._workers
        for candidate in rows:
            if candidate.status != "ok":
                self._finish([candidate.refusal()], workers.pools[0])
        runnable = [each for each in rows if each.status == "ok"]
        cards = workers.by_card() if workers.each_device else self._proven or workers.by_card()
        workers.spread(
            self._task(job, [each], [card]) for each in runnable if each.is_baseline for card in cards
        )
        # Exports are compared with their references through the files that those leave in `scratch`.
        exports = [each for each in runnable if each.exports]
        groups = [[each] for each in runnable if not (each.exports or each.is_baseline)]
        groups += [exports] * bool(exports)
        workers.spread(self._task(job, group, share) for group in groups for share in workers.shares(cards))

    def _baseline(self, job: Measure, against: Sequence[str], pool: Pool) -> None:
        """Keeps the job for the card's variants, without the metric plugins that brought its worker down."""
        while True:
            placed = replace(_job_for(pool, job), against={ref: given_for(pool, ref) for ref in against})
            pool.expect({BASELINE: Prepare(model=placed.model)})
            results, failure = self._rows(pool, Candidate(BASELINE), placed, job.shapes)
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
                job, fingerprint=self._facts[pool.card].fingerprint, shapes=shapes or self._shapes
            )
        if job.in_torch or results[0].status != "ok":
            self._finish(results, pool)
        else:
            pool.progress(BASELINE, results[0])

    def _task(self, job: Measure, group: Sequence[Candidate], cards: Sequence[str]) -> Task:
        """A group's rows, one after another in one pool."""

        def work(pool: Pool) -> None:
            for candidate in group:
                self._finish(self._variant(job, candidate, pool), pool)

        name = ", ".join(each.label for each in group)
        return Task(name, work, functools.partial(self._give_up, group, cards), cards)

    def _variant(self, job: Measure, candidate: Candidate, pool: Pool) -> list[Result]:
        lacks_model = candidate.needs_model and pool.card not in self._proven
        if lacks_model or (pool.card, candidate.runtime) in self._without_baseline:
            return [replace(candidate, status="skipped", reason=_NO_BASELINE).refusal()]
        pool.expect(_preparations([candidate], job.model, pool))
        proven = self._proven.get(pool.card, job)
        product = Path("exports", pool.slug(candidate.label))
        placed = replace(
            _job_for(pool, proven),
            candidate=candidate_for(pool, candidate),
            destination=str((pool.products or pool.scratch) / product),
            shapes=() if candidate.exports else proven.shapes,
        )
        making = self._making(job, candidate, pool)
        work = making.in_runtime(placed, pool) if making and making.format else placed

        def measure() -> list[Result]:
            return self._rows(pool, candidate, work, placed.shapes)[0]

        results = replacing(pool.out / product, measure) if pool.out and candidate.has_product else measure()
        if candidate.is_baseline and results[0].status != "ok":
            self._without_baseline.add((pool.card, candidate.runtime))
        command = making.command(candidate) if making and not candidate.is_given else None
        return [replace(result, command=command) if result.status == "ok" else result for result in results]

    def _making(self, job: Measure, candidate: Candidate, pool: Pool) -> Making | None:
        if not candidate.needs_model:
            return None
        format = None if candidate.runtime == TORCH else job.runtimes[candidate.runtime].format
        return Making(job.model, self._facts[pool.card], format, candidate.name not in self._uncalibrated)

    def _rows(
        self,
        pool: Pool,
        candidate: Candidate,
        job: object,
        shapes: Sequence[Case] = (),
        hand_out: Callable[[Errand], None] | None = None,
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
            elif isinstance(event, Errand) and hand_out:
                hand_out(event)

        failure = pool.run(candidate.label, job, listen)
        if failure and (draft := drafts.get(current)):
            warning = f"some figures are missing: {failure.reason}"
            drafts[current] = replace(draft, warnings=(*draft.warnings, warning))
        # A job that ends well before its last shape has sent a refusal, which holds for all of them.
        lost = Result(candidate.name, "failed", failure.reason) if failure else drafts[0]
        results = [
            replace(drafts.get(index, lost), case=case, runtime=candidate.runtime)
            for index, case in enumerate(shapes or [None])
        ]
        return results, None if drafts else failure

    def _give_up(
        self, rows: Sequence[Candidate], cards: Sequence[str] | None, reason: str, pool: Pool
    ) -> None:
        for row in rows:
            if not any((card, row.label) in self._finished for card in cards or [pool.card]):
                self._finish([replace(row, status="failed", reason=reason).refusal()], pool)

    def _finish(self, results: Sequence[Result], pool: Pool) -> None:
        """A variant's rows. Each shape that they leave out gets one that says why."""
        first = results[0]
        reason = _NO_BASELINE if first.case else _FIRST_SHAPE_ONLY
        unmeasured = (
            Result(first.variant, "skipped", reason, runtime=first.runtime) if first.status == "ok" else first
        )
        for index, shape in enumerate(self._shapes or [None]):
            own = (result for result in results if result.case == shape)
            result = next(own, first if index == 0 else unmeasured)
            self._builder.add(replace(result, case=shape), index, pool.environment)
        name = row_name(first.variant, first.runtime)
        self._finished.add((pool.card, name))
        self._builder.write()
        pool.progress(name, first)


def _rounding(pool: Pool, file: str) -> RoundExperts:
    return RoundExperts(file, pool.device)


def _job_for(pool: Pool, job: Measure) -> Measure:
    return replace(job, model=model_for(pool, job.model), scratch=str(pool.scratch))


def _preparations(rows: Sequence[Candidate], model: ModelSpec, pool: Pool) -> dict[str, Prepare]:
    def preparation(row: Candidate) -> Prepare:
        is_variant = not (row.recipe or row.is_given or row.is_baseline or row == AS_IT_IS)
        return Prepare(row.name if is_variant else None, model_for(pool, model) if row.needs_model else None)

    return {row.label: preparation(row) for row in rows if row.status == "ok"}
