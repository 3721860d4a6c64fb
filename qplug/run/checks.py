"""Everything that can be refused before a model loads. Plugins are imported only in a worker."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from qplug.errors import UsageError
from qplug.registry import BACKENDS, plugin_names
from qplug.results import BASELINE
from qplug.run.devices import separate_cards
from qplug.run.inspection import Candidate, DescribeRuntime, InspectVariant, LoadPlugin
from qplug.run.jobs import FindModel, ModelSpec
from qplug.run.lineup import Lineup
from qplug.run.report_builder import ReportBuilder
from qplug.run.travel import model_for
from qplug.runtime import TORCH, Runtime
from qplug.variants.recipe import read_recipe
from qplug.variants.syntax import parse_variant
from qplug.workers.dispatcher import Dispatcher
from qplug.workers.events import Failure
from qplug.workers.interface import Pool


def check_variant(workers: Dispatcher, variant: str) -> Candidate:
    """Raises `UsageError` for a wrong one. A broken plugin only makes its candidate fail."""
    if workers.remote and (backend := parse_variant(variant).backend) in plugin_names(BACKENDS):
        workers.vet(lambda pool: _require_backend(pool, backend))
    answer = workers.ask(InspectVariant(variant), lambda candidate: candidate.reason)
    if isinstance(answer, Candidate):
        return answer
    assert isinstance(answer, Failure)
    if answer.usage:
        raise UsageError(answer.reason)
    return Candidate(variant, "failed", answer.reason)


def _require_backend(pool: Pool, backend: str) -> None:
    answer = pool.ask(LoadPlugin(BACKENDS, backend))
    if isinstance(answer, Failure) and answer.usage:
        raise UsageError(f"it lacks the backend {backend!r}; install its plugin there")


def check_layer_variants(workers: Dispatcher, name: str, variants: Iterable[str], place: str) -> Candidate:
    """A row that is made of several variants, and can run only if all of them can."""
    candidates = [check_variant(workers, variant) for variant in variants]
    for candidate in candidates:
        if candidate.exports:
            raise UsageError(
                f"{candidate.name} exports whole models, and {place} takes only backends that replace layers"
            )
    blocked = next((candidate for candidate in candidates if candidate.status != "ok"), Candidate(name))
    return replace(blocked, name=name)


def check_recipe(workers: Dispatcher, path: str) -> Candidate:
    return replace(check_layer_variants(workers, path, read_recipe(path).variants, "a recipe"), recipe=True)


def check_runtimes(workers: Dispatcher, names: Sequence[str], lineup: Lineup) -> Lineup:
    """Add the runtimes to the lineup. One that is missing or broken costs only its own rows."""
    runtimes, unusable = {}, []
    for name in (each for each in names if each != TORCH):
        answer = workers.ask(DescribeRuntime(name), lambda runtime: runtime.missing)
        if isinstance(answer, Runtime) and not answer.missing:
            runtimes[name] = answer
        elif isinstance(answer, Runtime):
            unusable.append(Candidate(BASELINE, "skipped", answer.missing, runtime=name))
        elif isinstance(answer, Failure):
            unusable.append(Candidate(BASELINE, "failed", answer.reason, runtime=name))
    return replace(lineup, in_torch=TORCH in names, runtimes=runtimes, unusable=unusable)


def check_flags_for_exports(model: ModelSpec, candidates: Sequence[Candidate]) -> None:
    """Refuse the flags of a model where every variant measures a file as it is, and so none builds one."""
    if not candidates or any(candidate.needs_model for candidate in candidates):
        return
    if idle := [flag for flag, value in (("--model", model.ref), ("--dtype", model.dtype)) if value]:
        raise UsageError(
            f"leave out {', '.join(idle)}, which would be ignored: "
            f"{candidates[0].name} measures a file as it is"
        )


def loadable_plugins(workers: Dispatcher, group: str, builder: ReportBuilder) -> tuple[str, ...]:
    """The plugins of a group that can be imported. Each of the others gets a warning in the report."""
    loadable = []
    for name in plugin_names(group):
        answer = workers.ask(LoadPlugin(group, name))
        if isinstance(answer, Failure):
            where = f" on {', '.join(pool.name for pool in workers.pools)}" if workers.remote else ""
            builder.warn(f"left out {name!r} of {group}{where}: {answer.reason}")
        else:
            loadable.append(name)
    return tuple(loadable)


def check_model(workers: Dispatcher, model: ModelSpec) -> None:
    """Send other machines the user's files, and leave out those that cannot get at the model."""
    if not workers.remote:
        return
    answers = workers.vet(lambda pool: pool.ask(FindModel(model_for(pool, model))))
    faults = {pool: each.reason for pool, each in answers.items() if isinstance(each, Failure) and each.usage}
    # A plugin may object to a model that is another plugin's. If all do, the baseline will tell.
    if len(faults) < len(answers):
        workers.leave_out(faults)


def settle_pools(workers: Dispatcher, builder: ReportBuilder, variants: Sequence[str]) -> None:
    """After the last check: the first pool that is left gives the report its environment."""
    separate_cards(workers)
    builder.plan(variants, workers.pools[0].environment)


def wrong_call(failure: Failure, pool: Pool) -> UsageError:
    return UsageError(f"{failure.reason} (on {pool.name})" if pool.device else failure.reason)
