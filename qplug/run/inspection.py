"""Questions about plugins, answered before any model loads. The command line puts them to a worker."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from qplug.errors import PluginError
from qplug.records import ExportPlan
from qplug.registry import BACKENDS, RUNTIMES, load_plugin
from qplug.results import BASELINE, Result, Status
from qplug.runtime import TORCH, Runtime, row_name
from qplug.variants.options import OptionHelp, describe_options
from qplug.variants.resolve import describe_backend, exports, missing_libraries, resolve_variant
from qplug.workers.events import Send, Stage

_LOADING = Stage("loading the plugin")


@dataclass(frozen=True)
class Candidate:
    """A row to come. Unless `status` is "ok" it cannot run, for the `reason` given.

    recipe: whether `name` is the path of a recipe, and not a variant.
    is_given: whether `name` is someone else's model, which is measured as it is.
    file: where the worker finds that recipe or model, if not at `name`.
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
    is_given: bool = False
    runtime: str = TORCH

    @property
    def label(self) -> str:
        return row_name(self.name, self.runtime)

    @property
    def is_baseline(self) -> bool:
        return self.name == BASELINE and not self.is_given

    @property
    def has_product(self) -> bool:
        """Whether the row writes files that are worth keeping."""
        return self.exports or not (self.runtime == TORCH or self.is_baseline or self.is_given)

    def refusal(self) -> Result:
        return Result(self.name, self.status, self.reason, runtime=self.runtime)


# What `qplug quantize` makes of a compressed model when it is given no variant.
AS_IT_IS = Candidate("as it is")
UNCOMPRESSED = "float"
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


@dataclass(frozen=True)
class DescribeRuntime:
    name: str


def send_runtime(job: DescribeRuntime, send: Send) -> None:
    send(_LOADING)
    runtime = load_plugin(RUNTIMES, job.name).hook.qplug_describe_runtime()
    if not isinstance(runtime, Runtime):
        raise PluginError(f"qplug_describe_runtime must return a qplug.Runtime, not {type(runtime).__name__}")
    send(runtime)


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
