"""`qplug.quantize`: compress a model in place, a few layers at a time."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import nn

from qplug.compress.batching import batches_by_part
from qplug.compress.converter import Converter, Outcomes, Schedule, blamed_on, one_by_one
from qplug.compress.coverage import (
    ALREADY_COMPRESSED,
    ALREADY_QUANTIZED,
    measure_coverage,
)
from qplug.compress.filters import LayerFilter
from qplug.compress.holders import opened
from qplug.compress.journal import Journal, Lack
from qplug.compress.memory import release_mapped_files
from qplug.compress.planning import VariantLike, plan_work, read_variant, takes_embeddings, variants_in
from qplug.compress.recovery.request import Recovery
from qplug.compress.recovery.session import Session, own_calibration
from qplug.compress.replace import PlannedVariant, fuse_model
from qplug.compress.summary import QuantizeError, Summary, layer_notes
from qplug.compress.walk import Site, find_layers, require_module
from qplug.errors import UsageError, one_line
from qplug.layers.hub_kernels import without_hub_kernels
from qplug.measure.judge import LOW_COVERAGE, MIN_COVERAGE, NO_SMALLER
from qplug.measure.memory import stored_bytes
from qplug.methods.shrinkage import MIN_SAMPLES
from qplug.records import Calibration, Context, Skip, Statistics

CalibrationLike = Iterable[Any] | Calibration | Callable[[], Iterable[Any] | Calibration]

_RANDOM_USED = "calibrated on random inputs, which can be worse than none; give data as --calibration"
_RANDOM_UNUSED = "not calibrated, since there are only random inputs for that; give data as --calibration"
_FAILINGS: dict[Lack, str] = {
    "inputs": "never reached",
    "samples": f"gave fewer than {MIN_SAMPLES} different inputs to",
}


def quantize(
    model: nn.Module,
    variant: VariantLike,
    calibration: CalibrationLike | None = None,
    *,
    random_weights: bool = False,
    progress: Callable[[int, int], None] | None = None,
    device: torch.device | str | None = None,
    finalize: bool = True,
    recovery: Recovery | None = None,
    journal: Journal | None = None,
    schedule: Schedule = one_by_one,
) -> Summary:
    """Replace the model's layers with compressed ones, and say what was quantized and what was skipped.

    variant: such as "dense" or "bnb:kind=nf4:min_k=640", or a recipe or the path of its `.toml` file.
    calibration: batches (each a tensor, a tuple of arguments or a dict of keyword arguments), or a function
        that makes them, which is called only if the backend asks for statistics, or to recover.
    random_weights: tells backends that the weights are untrained, so that costly methods are pointless.
    progress: called with the number of layers done and their total.
    device: where the work is done. Layers move there a few at a time, and return.
    finalize: false leaves out the backends' work that spans layers, such as fusion.
    recovery: for a variant with `recover=STEPS`: a denoiser's pipeline, the seed, and where progress goes.
    journal, schedule: how the command `qplug quantize` keeps its finished layers, and uses further devices.

    While calibration runs on CUDA, the layers that are compressed already multiply by their decoded weights.
    Later blocks then see the error of the weights, and not that of rounding activations.

    A wrong call raises `UsageError` and changes nothing. A later fault raises `QuantizeError`.
    """
    require_module(model)
    variant = read_variant(variant)
    target = None if device is None else torch.device(device)
    summary = Summary(_model=weakref.ref(model))
    # A lazy module has no size yet.
    if not any(map(nn.parameter.is_lazy, model.parameters())):
        summary.original_bytes = stored_bytes(model)
    with without_hub_kernels(model), ExitStack() as planning:
        planning.enter_context(opened(model, tables=takes_embeddings(variant), skipped=summary.skipped))
        sites = find_layers(model)
        recovery = recovery or Recovery()
        own_data = calibration is None and any(each.core.recover for each in variants_in(variant, sites))
        if own_data:
            calibration = own_calibration(model, recovery)
        context = _context(model, sites, target, calibration is not None, random_weights)
        layer_filter = LayerFilter(model, sites)
        work = plan_work(layer_filter, variant, context, summary)
        refuse_nonfinite(sites[name] for name in work)
        data = calibration if _needs_data(work) else None
        data = data() if callable(data) else data
        # Random weights have no real inputs for random ones to differ from.
        if isinstance(data, Calibration) and data.random and not random_weights:
            summary.notes = summary.warnings = ()
            work = plan_work(layer_filter, variant, context, summary, random_data=data)
            summary.warnings += (_RANDOM_USED if _needs_data(work) else _RANDOM_UNUSED,)
        # It would keep the float layers alive.
        del layer_filter
        batches = _calibration_batches(data, summary) if data is not None and _needs_data(work) else []
        recovers = any(planned.resolved.core.recover for planned in work.values())
        session = Session(model, work, [] if own_data else batches, recovery, context) if recovers else None
        if journal is not None:
            journal.open(model, work, batches)
        still_open = planning.pop_all()

    with without_hub_kernels(model), _saying_what_was_converted(model, summary):
        finished = () if journal is None else journal.finished
        with still_open, closing(_statistics(model, sites, work, batches, target, finished)) as layers:
            converter = Converter(sites, work, target, journal)
            _convert(schedule(converter, layers), converter, summary, progress)
        if session is not None:
            with blamed_on("recovering"):
                session.recover(sites, summary)
            del session
        if summary.quantized:
            used = [work[name] for name in summary.quantized] if finalize else []
            finish(model, used, stays_mapped=journal is not None)
    if summary.quantized:
        summary.warnings += tuple(_size_warnings(model, summary))
        summary.notes += layer_notes(model, summary.quantized)
    else:
        _warn_of_no_change(summary)
    return summary


def _context(
    model: nn.Module, sites: Mapping[str, Site], device: torch.device | None, calibrated: bool, random: bool
) -> Context:
    modules = [*(site.module for site in sites.values()), model]
    weights = (weight for module in modules for weight in module.parameters() if weight.is_floating_point())
    sample = next(weights, torch.empty(0))
    return Context(device or sample.device, sample.dtype, calibrated, random)


def refuse_nonfinite(sites: Iterable[Site]) -> None:
    # The extremes show NaN and inf too, and need no mask as large as the tensor.
    extremes: dict[torch.device, dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]]] = {}
    for site in sites:
        for role, tensor in site.module.named_parameters():
            extremes.setdefault(tensor.device, {})[site.name, role] = tensor.detach().aminmax()
    # A device is asked only once, since waiting for it would take longer than the work.
    for found in extremes.values():
        are_finite = (
            torch.stack([end for ends in found.values() for end in ends]).isfinite().view(-1, 2).all(1)
        )
        for (name, role), is_finite in zip(found, are_finite.tolist(), strict=True):
            if not is_finite:
                raise UsageError(
                    f"the {role} of the layer {name!r} holds NaN or inf, so nothing was quantized; "
                    f"mend it, or leave it out with exclude={name}"
                )


def _needs_data(work: Mapping[str, PlannedVariant]) -> bool:
    return any(planned.plan.statistics or planned.resolved.core.recover for planned in work.values())


def _calibration_batches(data: Iterable[Any] | Calibration, summary: Summary) -> list[Any]:
    if isinstance(data, Calibration):
        summary.calibration_source = data.source
        summary.warnings += data.warnings
        data = data.batches
    batches = [data] if isinstance(data, torch.Tensor | Mapping) else list(data)
    if not batches or any(isinstance(batch, str) for batch in batches):
        raise UsageError("calibration needs one or more batches: tensors, tuples of arguments or dicts")
    return batches


def _statistics(
    model: nn.Module,
    sites: Mapping[str, Site],
    work: Mapping[str, PlannedVariant],
    batches: list[Any],
    device: torch.device | None,
    finished: Collection[str],
) -> Generator[dict[str, Statistics | None]]:
    """Yield `work` in batches. Layers that need no statistics come first, so the others see their error."""
    uncalibrated = [name for name, planned in work.items() if not planned.plan.statistics]
    for part in batches_by_part(model, uncalibrated, device):
        yield from map(dict.fromkeys, part)
    calibrated = [name for name, planned in work.items() if planned.plan.statistics]
    if calibrated:
        from qplug.compress.calibration.gather import gather_statistics

        wanted = tuple(dict.fromkeys(kind for name in calibrated for kind in work[name].plan.statistics))
        # Weak, so that each float layer is freed when it has been replaced.
        layers = weakref.WeakValueDictionary({name: sites[name].module for name in calibrated})
        aimed, capped = (
            [name for name in calibrated if kind in work[name].plan.statistics]
            for kind in ("drift", "capped_rows")
        )
        yield from gather_statistics(
            model, layers, batches, wanted, device=device, aimed=aimed, capped=capped, finished=finished
        )


def _convert(
    batches: Iterable[Outcomes],
    converter: Converter,
    summary: Summary,
    progress: Callable[[int, int], None] | None,
) -> None:
    lacking: dict[Lack | None, list[str]] = defaultdict(list)
    done = 0
    for batch in batches:
        outcomes = {}
        for name, outcome in batch:
            outcomes[name] = outcome
            if isinstance(outcome.result, Skip):
                summary.skipped[name] = outcome.result.reason
            else:
                converter.sites[name].put(outcome.result)
                summary.quantized.append(name)
                lacking[outcome.lack].append(name)
        done += len(outcomes)
        if converter.journal is not None:
            converter.journal.add(outcomes)
        if progress is not None:
            progress(done, len(converter.work))
    summary.warnings += tuple(
        f"the calibration data {failing} {len(names)} of the layers, such as {names[0]!r}, "
        "so they were compressed without statistics"
        for lack, failing in _FAILINGS.items()
        if (names := lacking[lack])
    )
    if unaimed := lacking["drift"]:
        summary.notes += (
            f"{len(unaimed)} of the layers, such as {unaimed[0]!r}, cannot be calibrated in step with the "
            "float model, so they were rounded without aiming",
        )


def finish(model: nn.Module, used: Iterable[PlannedVariant], *, stays_mapped: bool = False) -> None:
    """The work that spans layers: each backend's, and then fusion."""
    # Variants that differ only in the core's filters are the same to their backend.
    distinct = {(each.resolved.plugin.name, *each.options.items()): each for each in used}
    with torch.inference_mode(False), torch.no_grad():
        if not stays_mapped:
            release_mapped_files(model)
        for variant in distinct.values():
            with blamed_on(f"finalizing {variant.resolved.variant.text}"):
                variant.resolved.plugin.hook.qplug_finalize_model(model=model, options=variant.plan.options)
        if distinct:
            with blamed_on("fusing"):
                fuse_model(model)


@contextmanager
def _saying_what_was_converted(model: nn.Module, summary: Summary) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) and not summary.quantized:
            raise
        cause = error.__cause__ if isinstance(error, QuantizeError) else error
        raise QuantizeError(f"{one_line(error)}; {_converted(summary)}", summary) from cause
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(_converted(summary))
        raise
    finally:
        coverage = measure_coverage(model, summary.skipped)
        summary.coverage, summary.left_bytes = coverage.share, coverage.left


def _converted(summary: Summary) -> str:
    names = summary.quantized
    if not names:
        return "no layer was converted"
    listing = ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])
    return f"the model still runs, with {len(names)} of its layers converted ({listing})"


def _size_warnings(model: nn.Module, summary: Summary) -> Iterator[str]:
    if ALREADY_QUANTIZED in summary.skipped.values():
        yield "the model is already quantized in part, and only its float layers were compressed"
    if summary.coverage < MIN_COVERAGE:
        yield LOW_COVERAGE
    if summary.original_bytes and stored_bytes(model) >= summary.original_bytes:
        yield NO_SMALLER


def _warn_of_no_change(summary: Summary) -> None:
    counts = summary.counts().skipped
    reasons = ", ".join(f"{reason} ({count})" for reason, count in counts.items())
    if ALREADY_COMPRESSED in counts or ALREADY_QUANTIZED in counts:
        message = f"the model is already quantized, so nothing was changed: {reasons}"
    else:
        message = f"no layer was quantized: {reasons or 'the model has no nn.Linear or nn.Conv2d'}"
    summary.warnings += (message,)
    warnings.warn(message, stacklevel=3)
