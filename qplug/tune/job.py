"""The search as a job for a worker, and its side in the command's process, which imports no torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qplug.checkpoint.folder import TUNING_JOURNAL
from qplug.errors import UsageError
from qplug.registry import METRICS, MODELS
from qplug.results import Result, Tuning
from qplug.run.checks import loadable_plugins
from qplug.run.inspection import Candidate
from qplug.run.jobs import Facts, ModelSpec
from qplug.run.report_builder import ReportBuilder
from qplug.tune.goal import Goal
from qplug.workers.events import Turn
from qplug.workers.pool import WorkerPool

# The row of the model that is saved, and the name of the search itself in progress bars, logs and faults.
TUNED = "tuned"
SEARCH = "search"


@dataclass(frozen=True)
class Tune:
    """`given_up` are the variants that brought an earlier worker of this search down."""

    model: ModelSpec
    variants: tuple[str, ...]
    goal: Goal
    metrics: tuple[str, ...]
    repeats: int | None
    out: str
    scratch: str
    given_up: tuple[str, ...] = ()


@dataclass(frozen=True)
class Milestone:
    """A line for standard error."""

    text: str


def run_search(
    pool: WorkerPool,
    builder: ReportBuilder,
    model: ModelSpec,
    candidates: Sequence[Candidate],
    goal: Goal,
    repeats: int | None,
    out: Path,
) -> None:
    """One worker does it all. If a plugin brings that down, another resumes without the plugin."""
    for candidate in candidates:
        if candidate.status != "ok":
            builder.add(candidate.refusal())
    variants = tuple(candidate.name for candidate in candidates if candidate.status == "ok")
    # From here on the folder is known as the search's own, whatever else the command writes in it.
    out.mkdir(parents=True, exist_ok=True)
    (out / TUNING_JOURNAL).touch()
    model = replace(model, plugins=loadable_plugins(pool, MODELS, builder))
    metrics = loadable_plugins(pool, METRICS, builder)
    job = Tune(model, variants, goal, metrics, repeats, str(out), str(pool.scratch))
    while set(job.variants) - set(job.given_up):
        listener = _Listener(pool, builder)
        failure = pool.run(SEARCH, job, listener)
        if failure is None:
            return
        metric = failure.stage and failure.stage.metric
        if listener.variant and not failure.usage:
            listener(Result(listener.variant, "failed", failure.reason))
            job = replace(job, given_up=(*job.given_up, listener.variant))
        elif metric in job.metrics and metric != goal.limit.plugin:
            builder.warn(f"left out {metric!r} of {METRICS}: {failure.reason}")
            job = replace(job, metrics=tuple(name for name in job.metrics if name != metric))
        elif failure.usage:
            raise UsageError(failure.reason)
        else:
            listener(Result(SEARCH, "failed", failure.reason))
            return


class _Listener:
    """Passes one worker's events on. `variant` is the one that is to blame if the worker fails now."""

    def __init__(self, pool: WorkerPool, builder: ReportBuilder) -> None:
        self._pool = pool
        self._builder = builder
        self.variant: str | None = None

    def __call__(self, event: object) -> None:
        if isinstance(event, Turn):
            self.variant = event.variant
        elif isinstance(event, Facts):
            self._builder.learn(event)
        elif isinstance(event, Milestone):
            print(event.text, file=sys.stderr, flush=True)
        elif isinstance(event, Tuning):
            self._builder.tuning = event
        elif isinstance(event, Result):
            self._builder.add(event)
            self._builder.write()
            self._pool.progress(event.variant, event)
