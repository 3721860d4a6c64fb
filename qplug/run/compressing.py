"""Compresses a model for a row: with the workload's calibration data, progress and the time that it took."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from qplug.compress.converter import Schedule, one_by_one
from qplug.compress.journal import Journal
from qplug.compress.quantize import quantize
from qplug.compress.recovery.request import Recovery
from qplug.compress.summary import Summary
from qplug.inputs.batches import model_device
from qplug.measure.attention_masks import eager_masks
from qplug.measure.clocks import synchronize
from qplug.records import Calibration, Metric, Settings, Workload
from qplug.run.inspection import Candidate
from qplug.run.row import Row
from qplug.variants.options import CoreOptions
from qplug.variants.recipe import Recipe, read_recipe
from qplug.variants.resolve import resolve_variant
from qplug.workers.events import Send, Stage


def compress(
    model: nn.Module,
    candidate: Candidate,
    calibration: Callable[[], Calibration] | None,
    send: Send,
    *,
    random_weights: bool,
    device: torch.device | None = None,
    variant: Recipe | str | None = None,
    recovery: Recovery | None = None,
    journal: Journal | None = None,
    schedule: Schedule = one_by_one,
) -> tuple[Row, Summary]:
    """Change `model` in place, and start its row. `quantize_s` leaves out the making of calibration data.

    variant: what to make in the candidate's stead.
    """
    making_s = 0.0

    def timed(make: Callable[[], Calibration]) -> Calibration:
        nonlocal making_s
        send(Stage("making calibration data"))
        began = time.perf_counter()
        data = make()
        data = replace(data, batches=list(data.batches))
        making_s = time.perf_counter() - began
        send(Stage("quantizing"))
        return data

    def progress(done: int, total: int) -> None:
        # These go by quickly, and would spoil the estimate of the time left.
        is_earlier = journal is not None and done <= len(journal.finished)
        send(Stage("passing the layers of an earlier run" if is_earlier else "quantizing", done, total))

    send(Stage("quantizing"))
    chosen = variant or variant_of(candidate)
    resolved = chosen if isinstance(chosen, Recipe) else resolve_variant(chosen)
    start = time.perf_counter()
    with quiet_about_no_change():
        summary = quantize(
            model,
            resolved,
            calibration and functools.partial(timed, calibration),
            random_weights=random_weights,
            progress=progress,
            device=device,
            recovery=replace(recovery or Recovery(), progress=lambda *stage: send(Stage(*stage))),
            journal=journal,
            schedule=schedule,
        )
    synchronize(model_device(model))
    row = Row(candidate.name)
    row.add(Metric("quantize_s", time.perf_counter() - start - making_s, "s"))
    row.add_summary(summary)
    return row, summary


def recovery_for(workload: Workload, settings: Settings) -> Recovery:
    """A pipeline's trajectories serve only where the model is its denoiser."""
    pipeline = workload.companions.get("pipeline")
    denoises = any(getattr(pipeline, role, None) is workload.model for role in ("unet", "transformer"))
    return Recovery(pipeline if denoises else None, settings)


def variant_of(candidate: Candidate) -> Recipe | str:
    return read_recipe(candidate.file or candidate.name) if candidate.recipe else candidate.name


def core_options(candidate: Candidate) -> list[CoreOptions]:
    """Give the options that every backend takes, for each of the candidate's variants."""
    chosen = variant_of(candidate)
    return [
        resolve_variant(each).core for each in (chosen.variants if isinstance(chosen, Recipe) else [chosen])
    ]


def wants_compiling(candidate: Candidate) -> bool:
    return any(each.compile for each in core_options(candidate))


def compiled(model: nn.Module) -> nn.Module:
    # `Module.compile` would leave a model that is built only of torch.nn's own classes uncompiled.
    wrapper = torch.compile(model)
    assert isinstance(wrapper, nn.Module)
    # `bench` times single layers, whose host time the patching would add to.
    if any(type(module).__module__.startswith("transformers") for module in model.modules()):
        wrapper.forward = eager_masks()(wrapper.forward)
    return wrapper


@contextlib.contextmanager
def quiet_about_no_change() -> Iterator[None]:
    """`qplug.quantize` warns when it changes nothing, and a skipped row says so already."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no layer was quantized|the model is already quantized")
        yield
