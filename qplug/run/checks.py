"""Everything that can be refused before a model loads. Plugins are imported only in a worker."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from qplug.errors import UsageError
from qplug.registry import plugin_names
from qplug.run.inspection import Candidate, InspectVariant, LoadPlugin
from qplug.run.report_builder import ReportBuilder
from qplug.variants.recipe import read_recipe
from qplug.workers.events import Failure
from qplug.workers.pool import WorkerPool


def check_variant(pool: WorkerPool, variant: str) -> Candidate:
    """Raises `UsageError` for a wrong one. A broken plugin only makes its candidate fail."""
    answer = pool.ask(InspectVariant(variant))
    if isinstance(answer, Candidate):
        return answer
    assert isinstance(answer, Failure)
    if answer.usage:
        raise UsageError(answer.reason)
    return Candidate(variant, "failed", answer.reason)


def check_layer_variants(pool: WorkerPool, name: str, variants: Iterable[str], place: str) -> Candidate:
    """A row that is made of several variants, and can run only if all of them can."""
    candidates = [check_variant(pool, variant) for variant in variants]
    for candidate in candidates:
        if candidate.exports:
            raise UsageError(
                f"{candidate.name} exports whole models, and {place} takes only backends that replace layers"
            )
    blocked = next((candidate for candidate in candidates if candidate.status != "ok"), Candidate(name))
    return replace(blocked, name=name)


def check_recipe(pool: WorkerPool, path: str) -> Candidate:
    return replace(check_layer_variants(pool, path, read_recipe(path).variants, "a recipe"), recipe=True)


def loadable_plugins(pool: WorkerPool, group: str, builder: ReportBuilder) -> tuple[str, ...]:
    """The plugins of a group that can be imported. Each of the others gets a warning in the report."""
    loadable = []
    for name in plugin_names(group):
        answer = pool.ask(LoadPlugin(group, name))
        if isinstance(answer, Failure):
            builder.warn(f"left out {name!r} of {group}: {answer.reason}")
        else:
            loadable.append(name)
    return tuple(loadable)
