"""What the worker does for `qplug tune`: ready the model and its data, search, and save the winner."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from pathlib import Path

import torch

from qplug.checkpoint.folder import TUNING_JOURNAL
from qplug.checkpoint.reading.floats import float_model, has_read_layers
from qplug.checkpoint.save_and_load import check_saveable
from qplug.checkpoint.staging import WORK
from qplug.compress.calibration.source import calibration_for
from qplug.errors import UsageError
from qplug.inputs.batches import run_batch
from qplug.layers.label import compressed_layers
from qplug.measure.environment import describe_software
from qplug.measure.fingerprint import data_checksum, fingerprint
from qplug.measure.memory import stored_bytes
from qplug.measure.metrics import Clock, size
from qplug.measure.outputs import class_scores
from qplug.records import Calibration, Workload
from qplug.registry import BACKENDS, find_entry_point, package_of
from qplug.results import BASELINE, Tuning
from qplug.run.jobs import Facts
from qplug.run.piecewise import Piecewise, loading, working_in
from qplug.run.tasks import build
from qplug.run.workloads import choose_device, context_of
from qplug.tune.by_estimates import EstimatedSearch
from qplug.tune.by_surveys import search_by_surveys
from qplug.tune.candidates import make_menu
from qplug.tune.delivery import deliver, waiting_room
from qplug.tune.evaluator import Evaluator
from qplug.tune.goal import Goal, Limit
from qplug.tune.job import LEAST_LOSS, TUNED, Milestone, Tune, write_recipe
from qplug.tune.journal import Journal, read_steps, write_steps
from qplug.tune.strategy import Outcome, worst_layers
from qplug.tune.targets import CheckpointTarget, ExportTarget, Target
from qplug.variants.resolve import resolve_variant
from qplug.variants.syntax import parse_variant
from qplug.workers.events import Send, Stage, Turn

_HOST_FACTS = ("platform", "python", "processor", "threads")


def search(job: Tune, send: Send) -> None:
    if isinstance(job.goal.limit, Limit):
        _search(job, send, None)
        return
    # A search for a size builds no more than its result, so it can do without ever holding a whole model.
    with working_in(Path(job.out, WORK), job.model) as piecewise:
        _search(job, send, piecewise)


def _search(job: Tune, send: Send, piecewise: Piecewise | None) -> None:
    variants = [variant for variant in job.variants if variant not in job.given_up]
    for variant in variants:
        if resolve_variant(variant).core.compile:
            raise UsageError(f"{variant}: a single layer cannot be compiled; compile the tuned model instead")
        if resolve_variant(variant).core.recover:
            raise UsageError(
                f"{variant}: every mix would train anew; tune without recover, and add it to the recipe"
            )
    workload, facts = (piecewise.build if piecewise else build)(job.model, send, metrics=job.metrics)
    if not job.goal.is_timed and has_read_layers(workload.model):
        # Each layer is chosen anew, and its effect comes from gradients, which codes do not have.
        warning = (
            "the baseline is the checkpoint's decoded weights, so its size is theirs; "
            f"the codes themselves take {size(stored_bytes(workload.model))}"
        )
        with loading(piecewise):
            workload = replace(workload, model=float_model(workload.model))
        facts = replace(facts, warnings=(*facts.warnings, warning))
    limit, out = job.goal.limit, Path(job.out)
    context = context_of(workload, choose_device(job.model.device), calibrated=True)
    if limit.metric in ("kl", "top1_agreement") and not _predicts(workload, limit.metric):
        flag = "--max-kl" if limit.metric == "kl" else "--min-agreement"
        raise UsageError(f"{flag} needs a causal language model or a classifier, and --data to measure it on")
    target: Target = CheckpointTarget(workload, out)
    if job.goal.export is not None:
        target = ExportTarget(job.goal.export, workload, job.model.settings, context.device)
    elif not job.survey:
        check_saveable(workload.model, out, workload.companions)
    send(facts)
    # Otherwise the backward passes would keep every layer's input, for gradients that nobody wants.
    workload.model.requires_grad_(False)
    menu = None if job.goal.is_timed else make_menu(job, variants, workload.model, target, context, send)
    send(Stage("making calibration data"))
    with torch.no_grad():
        calibration = calibration_for(workload, job.model.settings)
        calibration = replace(calibration, batches=list(calibration.batches))
    subject, stored = _subject(job, workload, calibration, facts), out / TUNING_JOURNAL
    if job.steps is None:
        journal = Journal(read_steps(stored), subject, functools.partial(write_steps, stored))
    else:
        journal = Journal(job.steps, subject, send)
    if journal.resumed and not job.survey:
        send(Milestone(f"resuming after {journal.resumed} finished steps"))

    large = piecewise if piecewise and piecewise.is_too_large_to_copy(workload.model) else None
    evaluator = Evaluator(job, workload, calibration, journal, send, large)
    send(evaluator.baseline)
    if isinstance(limit, Limit):
        limit = evaluator.anchored(limit)
    if job.survey:
        send(evaluator.survey(job.survey).result)
        return
    with waiting_room(out) as folder:
        # On another machine, nothing has claimed the folder yet.
        stored.touch()
        if menu is None:
            assert isinstance(limit, Limit)
            outcome = search_by_surveys(evaluator, variants, workload.model, limit, send)
        else:
            estimated = EstimatedSearch(menu, target, workload, calibration, evaluator, journal, folder, send)
            outcome = (
                estimated.within_quality(limit) if isinstance(limit, Limit) else estimated.within_size(limit)
            )
        if outcome is None:
            return
        send(_tuning(outcome, job.goal, evaluator.clock))
        send(Turn())
        send(Stage("saving"))
        # The recipe goes first: it serves even for a backend whose layers cannot be saved.
        if job.steps is None:
            write_recipe(out, outcome.recipe)
        if menu is None:
            target.write(outcome.model, folder, None)
        deliver(folder, out, is_export=job.goal.export is not None)
    stored.unlink(missing_ok=True)


@torch.no_grad()
def _predicts(workload: Workload, metric: str) -> bool:
    if not workload.evaluation or workload.task in ("causal-lm", "encoder-decoder"):
        return bool(workload.evaluation)
    # A reranker's one score agrees or not, but is no distribution whose KL could be estimated.
    if workload.examples and (workload.examples.kind != "class" or metric != "kl"):
        return workload.examples.kind == "class"
    return class_scores(run_batch(workload.model, workload.evaluation[0]), workload.task) is not None


def _tuning(outcome: Outcome, goal: Goal, clock: Clock | None) -> Tuning:
    compressed = {name for name, _, _ in compressed_layers(outcome.model)}
    chosen = {name: variant for name, variant in outcome.assigned.items() if name in compressed}
    objective = f"{clock.name} latency" if clock else "size"
    return Tuning(
        objective=objective if isinstance(goal.limit, Limit) else LEAST_LOSS,
        metric=goal.limit.metric,
        limit=goal.limit.value,
        chosen=TUNED if chosen else BASELINE,
        recipe=outcome.recipe.layers,
        worst_layers=tuple(worst_layers(outcome.surveys, chosen)),
        attempts=tuple(outcome.attempts),
    )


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
        [goal.limit.metric, goal.objective, goal.clock, goal.export, job.repeats],
        [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files],
        [package_of(find_entry_point(BACKENDS, backend)) for backend in backends],
    ]
    # Files that have travelled lie in a folder that differs for each worker and each command.
    return json.dumps(subject, sort_keys=True).replace(json.dumps(job.scratch)[1:-1], "")
