"""What the worker does for `qplug tune`: survey the variants, try mixes, and save the winner."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qplug.checkpoint.folder import TUNING_JOURNAL
from qplug.checkpoint.save_and_load import check_saveable, write_checkpoint
from qplug.compress.calibration.source import calibration_for
from qplug.compress.walk import find_layers, names_of
from qplug.errors import UsageError
from qplug.inputs.batches import run_batch
from qplug.layers.label import compressed_layers
from qplug.measure.environment import describe_software
from qplug.measure.fingerprint import data_checksum, fingerprint
from qplug.measure.metrics import Clock, label, show
from qplug.measure.outputs import class_scores
from qplug.records import Calibration, Workload
from qplug.registry import BACKENDS, find_entry_point, package_of
from qplug.results import BASELINE, Result, Tuning
from qplug.run.jobs import Facts
from qplug.run.tasks import build
from qplug.tune import strategy
from qplug.tune.evaluator import Evaluator
from qplug.tune.goal import Limit
from qplug.tune.job import TUNED, Milestone, Tune, write_recipe
from qplug.tune.journal import Journal, read_steps, write_steps
from qplug.tune.strategy import Attempt, Survey
from qplug.variants.globs import LayerNames
from qplug.variants.recipe import Recipe
from qplug.variants.resolve import resolve_variant
from qplug.variants.syntax import parse_variant
from qplug.workers.events import Send, Stage, Turn

_THIN_MARGIN = "it keeps to the limit by so little that other inputs may not"
_HOST_FACTS = ("platform", "python", "processor", "threads")


def search(job: Tune, send: Send) -> None:
    variants = [variant for variant in job.variants if variant not in job.given_up]
    for variant in variants:
        if resolve_variant(variant).core.compile:
            raise UsageError(f"{variant}: a single layer cannot be compiled; compile the tuned model instead")
        if resolve_variant(variant).core.recover:
            raise UsageError(
                f"{variant}: every mix would train anew; tune without recover, and add it to the recipe"
            )
    workload, facts = build(job.model, send, metrics=job.metrics)
    limit = job.goal.limit
    if limit.is_on_predictions and not _predicts(workload):
        flag = "--max-kl" if limit.metric == "kl" else "--min-agreement"
        raise UsageError(f"{flag} needs a causal language model or a classifier, and --data to measure it on")
    if not job.survey:
        check_saveable(workload.model, Path(job.out), workload.companions)
    send(facts)
    # Otherwise the backward passes would keep every layer's input, for gradients that nobody wants.
    workload.model.requires_grad_(False)
    send(Stage("making calibration data"))
    with torch.no_grad():
        calibration = calibration_for(workload, job.model.settings)
        calibration = replace(calibration, batches=list(calibration.batches))
    subject, stored = _subject(job, workload, calibration, facts), Path(job.out, TUNING_JOURNAL)
    if job.steps is None:
        journal = Journal(read_steps(stored), subject, functools.partial(write_steps, stored))
    else:
        journal = Journal(job.steps, subject, send)
    if journal.resumed and not job.survey:
        send(Milestone(f"resuming after {journal.resumed} finished steps"))

    evaluator = Evaluator(job, workload, calibration, journal, send)
    send(evaluator.baseline)
    if job.survey:
        send(evaluator.survey(job.survey).result)
        return
    surveys = []
    for variant in variants:
        surveys.append(evaluator.survey(variant))
        send(surveys[-1].result)
    send(Turn())
    if not any(survey.result.status == "ok" for survey in surveys):
        return
    surveys = [survey for survey in surveys if survey.effects]
    if limit.metric == "top1_agreement":
        surveys = strategy.in_agreement(surveys, limit)

    with evaluator.layers_shown():
        layers = names_of(find_layers(workload.model))
    attempts = []
    for attempt in _attempts(evaluator, surveys, layers, limit):
        send(Milestone(_describe(attempt, limit, evaluator.clock)))
        attempts.append(attempt)
    recipe, model = _confirm(evaluator, attempts, limit, send) or (Recipe({"*": BASELINE}), workload.model)

    assigned = recipe.assign(layers)
    chosen = {name: assigned[name] for name, _, _ in compressed_layers(model) if name in assigned}
    send(
        Tuning(
            objective=f"{evaluator.clock.name} latency" if evaluator.clock else "size",
            metric=limit.metric,
            limit=limit.value,
            chosen=TUNED if chosen else BASELINE,
            recipe=recipe.layers,
            worst_layers=tuple(strategy.worst_layers(surveys, chosen)),
            attempts=tuple(_describe(attempt, limit, evaluator.clock) for attempt in attempts),
        )
    )
    send(Turn())
    send(Stage("saving"))
    # The recipe goes first: it serves even for a backend whose layers cannot be saved.
    if job.steps is None:
        write_recipe(Path(job.out), recipe)
    write_checkpoint(model, Path(job.out), _companions(workload, model), keep_results=True)
    stored.unlink(missing_ok=True)


@torch.no_grad()
def _predicts(workload: Workload) -> bool:
    if not workload.evaluation or workload.task == "causal-lm":
        return bool(workload.evaluation)
    return class_scores(run_batch(workload.model, workload.evaluation[0]), workload.task) is not None


def _attempts(
    evaluator: Evaluator, surveys: Sequence[Survey], layers: LayerNames, limit: Limit
) -> Iterator[Attempt]:
    uniform = [strategy.uniform_attempt(survey, layers, limit, evaluator.check) for survey in surveys]
    yield from uniform

    def measure(recipe: Recipe) -> Result:
        known = (attempt.result for attempt in uniform if attempt.recipe == recipe)
        return next(known, None) or evaluator.check(recipe)

    unreached = {name for survey in surveys for name in survey.unreached}
    options = [option for survey in surveys for option in survey.options]
    yield from strategy.tighten("mix by layer", options, layers, limit, measure, unreached)
    if evaluator.clock:
        options = strategy.block_options(
            surveys, layers.layers, evaluator.layer_calls.values_written, evaluator.clock
        )
        yield from strategy.tighten("mix by block", options, layers, limit, measure, unreached)


def _confirm(
    evaluator: Evaluator, attempts: Sequence[Attempt], limit: Limit, send: Send
) -> tuple[Recipe, nn.Module] | None:
    """The best model whose own row keeps to the limit. That row is sent."""
    for attempt in strategy.rank(attempts, evaluator.baseline, evaluator.clock):
        result, model = evaluator.finish(attempt.recipe)
        if strategy.holds(limit, result):
            thin = [_THIN_MARGIN] if limit.cautious_load(result.metrics[limit.metric]) > 1 else []
            notes = (f"this is {attempt.name}", *result.notes)
            send(replace(result, warnings=(*result.warnings, *thin), notes=notes))
            return attempt.recipe, model
    return None


def _describe(attempt: Attempt, limit: Limit, clock: Clock | None) -> str:
    metrics = attempt.result.metrics
    names = (clock.speedup if clock else "weight_bytes", limit.metric)
    figures = [f"{label(name)} {show(metrics[name]) if name in metrics else 'absent'}" for name in names]
    if attempt.within_limit:
        verdict = "within the limit"
    else:
        verdict = "too near the limit" if strategy.holds(limit, attempt.result) else "misses the limit"
    return f"{attempt.name}: {', '.join(figures)}: {verdict}"


def _companions(workload: Workload, model: nn.Module) -> dict[str, Any]:
    """The workload's companions, with `model` in the baseline's place in the pipeline."""
    companions = dict(workload.companions)
    if "pipeline" in companions:
        pipeline = companions["pipeline"] = copy.copy(companions["pipeline"])
        for role, component in pipeline.components.items():
            if component is workload.model:
                setattr(pipeline, role, model)
    return companions


def _subject(job: Tune, workload: Workload, calibration: Calibration, facts: Facts) -> object:
    """All that the journal's steps depend on. The limit's value is no part of it."""
    settings, goal = job.model.settings, job.goal
    sources = [Path(path) for path in (settings.data, settings.calibration) if path]
    files = sorted(file for source in sources for file in (source, *source.rglob("*")) if file.is_file())
    backends = sorted({parse_variant(variant).backend for variant in job.variants})
    # A commit to an editable checkout, in the middle of a long search, should not undo it.
    software = {name: version for name, version in describe_software().items() if name != "git_sha"}
    machine = software | dict(facts.environment)
    if job.steps is not None:
        # Whichever machines have the card may share the search.
        machine = {name: fact for name, fact in machine.items() if name not in _HOST_FACTS}
    subject = [
        [machine, facts.workload, fingerprint(workload)],
        data_checksum([workload.args, dict(workload.kwargs), list(workload.evaluation), calibration.batches]),
        [goal.limit.metric, goal.objective, goal.clock, job.repeats],
        [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files],
        [package_of(find_entry_point(BACKENDS, backend)) for backend in backends],
    ]
    # Files that have travelled lie in a folder that differs for each worker and each command.
    return json.dumps(subject, sort_keys=True).replace(json.dumps(job.scratch)[1:-1], "")
