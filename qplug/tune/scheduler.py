"""Hands out the jobs of `tune`: the surveys side by side where there are devices, and then the search."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qplug.checkpoint.folder import TUNING_JOURNAL
from qplug.errors import UsageError
from qplug.registry import METRICS, MODELS
from qplug.results import Result, Tuning
from qplug.run.checks import check_model, loadable_plugins, settle_pools, wrong_call
from qplug.run.inspection import Candidate
from qplug.run.jobs import Facts, ModelSpec
from qplug.run.report_builder import ReportBuilder
from qplug.run.travel import model_for
from qplug.tune.delivery import deliver, waiting_room
from qplug.tune.goal import Goal
from qplug.tune.job import SEARCH, Milestone, Tune, write_recipe
from qplug.tune.journal import Steps, read_steps, write_steps
from qplug.variants.recipe import Recipe
from qplug.workers.dispatcher import Dispatcher, Task
from qplug.workers.events import Turn
from qplug.workers.interface import Pool


def run_search(
    workers: Dispatcher,
    builder: ReportBuilder,
    model: ModelSpec,
    candidates: Sequence[Candidate],
    goal: Goal,
    repeats: int | None,
    out: Path,
) -> None:
    model = replace(model, plugins=loadable_plugins(workers, MODELS, builder))
    metrics = loadable_plugins(workers, METRICS, builder)
    check_model(workers, model)
    card = workers.pools[0].card
    unlike = f"tune chooses for one kind of device, {card}, and this is another"
    workers.leave_out({pool: unlike for pool in workers.pools if pool.card != card})
    settle_pools(workers, builder, [candidate.name for candidate in candidates])
    for candidate in candidates:
        if candidate.status != "ok":
            builder.add(candidate.refusal())
    variants = tuple(candidate.name for candidate in candidates if candidate.status == "ok")
    if candidates and not variants:
        return
    # From here on the folder is known as the search's own, whatever else the command writes in it.
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    (out / TUNING_JOURNAL).touch()
    search = _Search(builder, Tune(model, variants, goal, metrics, repeats, str(out), scratch=""))
    try:
        if len(workers.pools) > 1 and goal.is_timed:
            workers.spread(search.task(variant) for variant in variants)
        workers.spread([search.task(None)])
    except UsageError:
        if is_new:
            _remove_unless_used(out)
        raise


def _remove_unless_used(out: Path) -> None:
    """A call that is refused before any step has finished leaves no folder."""
    files, own = set(out.iterdir()), {out / TUNING_JOURNAL, out / f"{SEARCH}.log"}
    if files <= own and not read_steps(out / TUNING_JOURNAL).results:
        for file in files:
            file.unlink()
        out.rmdir()


class _Search:
    """What the workers of one search share: the journal, and the plugins that have been given up."""

    def __init__(self, builder: ReportBuilder, job: Tune) -> None:
        self._builder = builder
        self._job = job
        self._out = Path(job.out)
        self._journal = self._out / TUNING_JOURNAL
        self._steps = read_steps(self._journal)
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def task(self, survey: str | None) -> Task:
        """One variant's survey, or with `None` the whole search, which finds the surveys in the journal."""

        def give_up(reason: str, pool: Pool) -> None:
            self._fail(survey or SEARCH, reason, pool)

        return Task(survey or SEARCH, functools.partial(self._work, survey), give_up)

    def _work(self, survey: str | None, pool: Pool) -> None:
        """If a plugin brings the worker down, another resumes without the plugin."""
        wanted = {survey} if survey else set(self._job.variants or [SEARCH])
        while wanted - set(self._job.given_up):
            job = self._job_for(pool, survey)
            listener = _Listener(functools.partial(self._hear, pool, job))
            failure = pool.run(survey or SEARCH, job, listener)
            if failure is None:
                if job.steps is not None and listener.has_chosen:
                    self._collect_model(pool, Path(job.out))
                return
            metric = failure.stage and failure.stage.metric
            if listener.variant and not failure.usage:
                self._fail(listener.variant, failure.reason, pool)
            elif metric in job.metrics and metric not in job.goal.limit.plugins:
                self._builder.warn(f"left out {metric!r} of {METRICS}: {failure.reason}")
                with self._lock:
                    metrics = tuple(name for name in self._job.metrics if name != metric)
                    self._job = replace(self._job, metrics=metrics)
            elif failure.usage:
                raise wrong_call(failure, pool)
            else:
                self._fail(survey or SEARCH, failure.reason, pool)
                return

    def _job_for(self, pool: Pool, survey: str | None) -> Tune:
        job = replace(self._job, model=model_for(pool, self._job.model), scratch=str(pool.scratch))
        if pool.device is None:
            return job
        return replace(job, out=str(pool.scratch / "tuned"), steps=self._steps, survey=survey)

    def _hear(self, pool: Pool, job: Tune, event: object) -> None:
        if isinstance(event, Facts):
            self._builder.learn(event)
        elif isinstance(event, Milestone):
            print(event.text, file=sys.stderr, flush=True)
        elif isinstance(event, Steps):
            with self._lock:
                self._steps = self._steps.joined(event)
                write_steps(self._journal, self._steps)
        elif isinstance(event, Tuning):
            self._builder.tuning = event
            if job.steps is not None:
                with warnings.catch_warnings(record=True) as notices:
                    write_recipe(self._out, Recipe(event.recipe))
                for notice in notices:
                    self._builder.warn(str(notice.message))
        elif isinstance(event, Result):
            self._report(event, pool)

    def _fail(self, name: str, reason: str, pool: Pool) -> None:
        with self._lock:
            self._job = replace(self._job, given_up=(*self._job.given_up, name))
        self._report(Result(name, "failed", reason), pool)

    def _report(self, result: Result, pool: Pool) -> None:
        self._builder.add(result, environment=pool.environment)
        self._builder.write()
        # Each worker sends again the rows that it finds in the journal.
        if result.variant not in self._reported:
            self._reported.add(result.variant)
            pool.progress(result.variant, result)

    def _collect_model(self, pool: Pool, saved: Path) -> None:
        with waiting_room(self._out) as folder, warnings.catch_warnings(record=True) as notices:
            folder.mkdir()
            pool.fetch(saved, folder)
            deliver(folder, self._out, is_export=self._job.goal.export is not None)
        for notice in notices:
            self._builder.warn(str(notice.message))
        self._journal.unlink()


class _Listener:
    """Passes one worker's events on. `variant` is the one that is to blame if the worker fails now."""

    def __init__(self, hear: Callable[[object], None]) -> None:
        self._hear = hear
        self.variant: str | None = None
        self.has_chosen = False

    def __call__(self, event: object) -> None:
        if isinstance(event, Turn):
            self.variant = event.variant
        self.has_chosen |= isinstance(event, Tuning)
        self._hear(event)
