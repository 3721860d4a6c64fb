"""What a worker does for the jobs of `run`."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from qplug.compress.coverage import float_embedding_bytes
from qplug.errors import QplugError
from qplug.inputs.batches import forked_rng, model_device
from qplug.measure.environment import describe_device
from qplug.measure.fingerprint import fingerprint
from qplug.measure.long_attention import long_attention_widths
from qplug.measure.memory import held_bytes
from qplug.records import Calibration, Metric, Settings, Workload
from qplug.registry import METRICS, load_plugin
from qplug.results import BASELINE, Case, Result
from qplug.run.against import TORCH_SUFFIXES, fetch, runtimes_for, stored_files
from qplug.run.default_variants import may_round_attention
from qplug.run.exporting import export
from qplug.run.flag_use import check_flags
from qplug.run.inspection import Candidate
from qplug.run.jobs import Facts, Measure, ModelSpec, Prepare
from qplug.run.measure_model import ModelMeter, row_as_given
from qplug.run.row import Row
from qplug.run.runtime_needs import check_tasks, scored_alike
from qplug.run.scoring import check_settings
from qplug.run.shapes import ShapeInputs, measure_baseline, measure_given, measure_variant
from qplug.run.workloads import (
    build_workload,
    choose_device,
    choose_dtype,
    choose_ref,
    describe_workload,
    dtype_name,
    dtype_of,
    model_plugins,
)
from qplug.runtime import TORCH
from qplug.variants.resolve import resolve_variant
from qplug.workers.events import Send, Stage

_WIDE = "the model is in float32, and the fused kernels are 16-bit; try --dtype float16 or --dtype bfloat16"


def prepare(job: Prepare, send: Send) -> None:
    """Importing this module was the first part of it. Whatever fails here fails again where it matters."""
    if job.model is not None:
        ref = choose_ref(job.model.ref, choose_device(job.model.device))
        for plugin in model_plugins(job.model.plugins):
            with contextlib.suppress(Exception):
                plugin.hook.qplug_prepare_model(ref=ref, settings=job.model.settings)
    if job.variant is not None:
        for requirement in resolve_variant(job.variant).description.requires:
            importlib.import_module(requirement.module)


def build(
    model: ModelSpec, send: Send, *, offload: bool = False, metrics: Sequence[str] = ()
) -> tuple[Workload, Facts]:
    """With `offload` the model is built on the CPU, in the dtype that its device would have.

    A flag that neither the model nor one of the metric plugins in `metrics` has a use for is refused.
    """
    device = choose_device(model.device)
    ref, dtype = choose_ref(model.ref, device), choose_dtype(model.dtype, device)
    send(Stage("building the model"))
    home = torch.device("cpu") if offload else device
    own_dtype = model.dtype == "auto" or (model.dtype is None and device.type != "cpu")
    settings = replace(model.settings, own_dtype=own_dtype)
    workload = build_workload(ref, home, dtype, settings, model_plugins(model.plugins))
    warnings = workload.warnings + check_flags(workload, settings, metrics)
    description = describe_workload(ref, workload, settings)
    if own_dtype and device.type == "cuda" and description["dtype"] == "float32":
        warnings += (_WIDE,)
    return workload, Facts(
        describe_device(device),
        description,
        warnings,
        cast=None if own_dtype else dtype_name(dtype),
        measuring_flags=tuple(workload.measuring_flags),
    )


def measure(job: Measure, send: Send) -> None:
    candidate, scratch = job.candidate, Path(job.scratch)
    if candidate is not None and candidate.exports:
        needed = workloads_of(job, send)[0][0] if candidate.needs_model else None
        send(Stage("exporting"))
        send(export(candidate.name, needed, job.model.settings, Path(job.destination), scratch, job.repeats))
        return
    (workload, settings), *further = workloads_of(job, send)
    plugins = [load_plugin(METRICS, name) for name in job.metrics]
    if candidate is None and not job.timed:
        if job.runtimes:
            check_settings(plugins, workload, settings)
        send(_untimed_baseline(workload))
        return
    device = choose_device(job.model.device)
    meter = functools.partial(
        ModelMeter, device=device, metric_plugins=plugins, repeats=job.repeats, send=send
    )
    others = [functools.partial(meter, *shape, generations=False) for shape in further]
    is_given = candidate is not None and candidate.is_given
    first = meter(workload, settings, scratch=scratch if job.reload and not is_given else None)
    if candidate is None:
        measure_baseline(first, others, send)
    elif is_given:
        row, model = _given_model(job, candidate, workload, send)
        measure_given(row, model, [first, *(make() for make in others)], send)
    else:
        measure_variant(candidate, [first, *(make() for make in others)], send)


def workloads_of(job: Measure, send: Send) -> list[tuple[Workload, Settings]]:
    """Build the workload of each shape. They share one model."""
    # Before the model itself, so that two of them are never held at once.
    further = [_shape_inputs(job, shape, send) for shape in job.shapes[1:]]
    first = _shared_workload(job, further, send)
    shapes = [(first, job.model.settings), *((each.for_model_of(first), each.settings) for each in further)]
    return [(scored_alike(workload, job.runtimes), settings) for workload, settings in shapes]


def _given_model(job: Measure, candidate: Candidate, original: Workload, send: Send) -> tuple[Row, nn.Module]:
    """Load someone else's model as `--model` would, in the original's dtype."""
    send(Stage("loading the model"))
    path, device = fetch(candidate.file or candidate.name, TORCH_SUFFIXES), choose_device(job.model.device)
    settings = Settings(trust_remote_code=job.model.settings.trust_remote_code, timed=False)
    dtype = dtype_of(original.model) or torch.float32
    given = build_workload(str(path), device, dtype, settings, model_plugins(job.model.plugins))
    row = row_as_given(candidate.name, given.model)
    row.warnings += given.warnings
    row.add(
        Metric("disk_bytes", sum(file.stat().st_size for file in stored_files(path, TORCH_SUFFIXES)), "B")
    )
    return row, given.model


def _shape_inputs(job: Measure, shape: Case, send: Send) -> ShapeInputs:
    model = job.model.with_settings(shape)
    inputs = ShapeInputs.of(build(model, send, metrics=job.metrics)[0], model.settings)
    gc.collect()
    return inputs


def _shared_workload(job: Measure, further: Sequence[ShapeInputs], send: Send) -> Workload:
    """The workload, proven to be the one that the baseline's worker built."""
    workload, facts = build(job.model, send, metrics=job.metrics)
    own = fingerprint(workload)
    if job.fingerprint is None:
        warnings = (*facts.warnings, *(warning for each in further for warning in each.workload.warnings))
        check_tasks(job.runtimes, workload, facts.workload["model"])
        names, trusted = [*[TORCH] * job.in_torch, *job.runtimes], job.model.settings.trust_remote_code
        against = {
            ref: runtimes_for(ref, path, names, workload, trusted) for ref, path in job.against.items()
        }
        if job.needs_makeup:
            facts = _with_makeup(facts, workload)
        send(replace(facts, warnings=warnings, fingerprint=own, against=against))
    else:
        _require_same(own, job.fingerprint)
    return sharing_calibration(replace(workload, scratch=job.scratch), Path(job.scratch, "calibration.pt"))


def _with_makeup(facts: Facts, workload: Workload) -> Facts:
    """Add what the default variants are chosen by."""
    model = workload.model
    if may_round_attention(facts):
        with forked_rng(model_device(model)):
            facts = replace(facts, long_attention=long_attention_widths(workload))
    whole = held_bytes(model) or 1
    convolutions = sum(held_bytes(each) for each in model.modules() if isinstance(each, nn.Conv2d))
    return replace(
        facts, embedding_share=float_embedding_bytes(model) / whole, convolution_share=convolutions / whole
    )


def sharing_calibration(workload: Workload, stored: Path) -> Workload:
    if workload.calibration is None:
        return workload
    return replace(workload, calibration=functools.partial(_made_once, workload.calibration, stored))


def _require_same(own: Mapping[str, int], baseline: Mapping[str, int]) -> None:
    for name in {**baseline, **own}:
        if own.get(name) != baseline.get(name):
            raise QplugError(
                f"{name} differs from the baseline's; the model must come out the same each time that it is "
                "built, so draw from the global generators, which qplug seeds, or seed your own"
            )


def _made_once(make: Callable[[], Calibration], stored: Path) -> Calibration:
    """Sampling data from a model can take minutes, so the first worker leaves it for the others."""
    # A batch may hold objects that cannot be saved or safely loaded, and a write may have been cut short.
    with contextlib.suppress(OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        return Calibration(*torch.load(stored, weights_only=True))
    data = make()
    batches = list(data.batches)
    with contextlib.suppress(Exception):
        torch.save((batches, data.source, data.warnings, data.random), stored)
    return replace(data, batches=batches)


def _untimed_baseline(workload: Workload) -> Result:
    row = Row(BASELINE, "torch")
    row.add(Metric("weight_bytes", held_bytes(workload.model), "B"))
    row.add_bits_per_weight(workload.model)
    row.absent["latency_ms"] = "no variant runs in torch, so there is nothing to compare its time with"
    return row.result()
