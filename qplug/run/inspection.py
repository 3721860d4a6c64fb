"""Questions about plugins, answered before any model loads. The command line puts them to a worker."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from qplug.records import ExportPlan
from qplug.registry import BACKENDS, load_plugin
from qplug.results import Result, Status
from qplug.variants.options import OptionHelp, describe_options
from qplug.variants.resolve import describe_backend, exports, missing_libraries, resolve_variant
from qplug.workers.events import Send, Stage

_LOADING = Stage("loading the plugin")


@dataclass(frozen=True)
class Candidate:
    """A row to come. Unless `status` is "ok" it cannot run, for the `reason` given.

    recipe: whether `name` is the path of a recipe, and not a variant.
    file: where the worker finds that recipe, if not at `name`.
    identity: equal for variants that differ only in spelling.
    reference: the variant that an exporting one is compared with.
    """

    name: str
    status: Status = "ok"
    reason: str | None = None
    recipe: bool = False
    exports: bool = False
    needs_model: bool = True
    identity: str = ""
    reference: Candidate | None = None
    file: str | None = None

    def refusal(self) -> Result:
        return Result(self.name, self.status, self.reason)


# What `qplug quantize` makes of a compressed model when it is given no variant.
AS_IT_IS = Candidate("as it is")
NEEDS_A_VARIANT = "give either --backend, such as --backend dense, or --recipe"


@dataclass(frozen=True)
class BackendFacts:
    summary: str
    exports: bool
    options: tuple[OptionHelp, ...]
    missing: str | None


def inspect_variant(text: str) -> Candidate:
    """Raises `UsageError` for a wrong name or value, and `PluginError` for a broken plugin."""
    resolved = resolve_variant(text)
    if resolved.missing:
        return Candidate(text, "skipped", resolved.missing, exports=resolved.exports)
    if not resolved.exports:
        return Candidate(text)

    def candidate(spelling: str) -> tuple[Candidate, ExportPlan]:
        options = resolve_variant(spelling).options
        plan = resolved.plugin.hook.qplug_plan_export(options=options) or ExportPlan()
        identity = f"{resolved.variant.backend}:{options!r}"
        return Candidate(spelling, exports=True, needs_model=plan.needs_model, identity=identity), plan

    own, plan = candidate(text)
    if plan.reference is None:
        return own
    reference, _ = candidate(f"{resolved.variant.backend}:{plan.reference}".rstrip(":"))
    return replace(own, reference=reference)


def with_references(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The candidates in order, but with the references of exporting ones before the first export."""
    given = list(candidates)
    spelled = {candidate.identity: candidate for candidate in reversed(given)}
    wanted = [candidate.reference for candidate in given if candidate.reference]
    references = [spelled.setdefault(reference.identity, reference) for reference in wanted]
    first = next((index for index, candidate in enumerate(given) if candidate.exports), 0)
    return list(dict.fromkeys([*given[:first], *references, *given[first:]]))


@dataclass(frozen=True)
class InspectVariant:
    variant: str


@dataclass(frozen=True)
class LoadPlugin:
    group: str
    name: str


@dataclass(frozen=True)
class DescribeBackend:
    name: str


def send_candidate(job: InspectVariant, send: Send) -> None:
    send(_LOADING)
    send(inspect_variant(job.variant))


def try_loading(job: LoadPlugin, send: Send) -> None:
    send(_LOADING)
    load_plugin(job.group, job.name)


def send_description(job: DescribeBackend, send: Send) -> None:
    send(_LOADING)
    plugin = load_plugin(BACKENDS, job.name)
    described = describe_backend(plugin)
    options = tuple(describe_options(described.options))
    send(BackendFacts(str(described.summary), exports(plugin), options, missing_libraries(described)))
