"""`qplug.compare`: the comparison of `qplug run`, for a live model in the caller's own process."""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qplug.compress.walk import require_module
from qplug.errors import PluginError, UsageError, one_line
from qplug.inputs.batches import forked_rng, model_device, split_batch
from qplug.measure.environment import describe_device
from qplug.records import Calibration, Settings, Workload
from qplug.registry import METRICS, Plugin, load_plugin, plugin_names
from qplug.results import Report, Result
from qplug.run.exporting import export
from qplug.run.inspection import Candidate, inspect_variant, with_references
from qplug.run.jobs import Facts
from qplug.run.measure_model import ModelMeter
from qplug.run.placement import refusing_calls_to
from qplug.run.report_builder import ReportBuilder
from qplug.run.workloads import describe_workload
from qplug.variants.syntax import parse_variants


@torch.inference_mode(False)
def compare(
    model: nn.Module,
    inputs: Any,
    variants: str | Iterable[str],
    calibration: Iterable[Any] | Calibration | None = None,
    *,
    repeats: int | None = None,
    seed: int = 0,
) -> Report:
    """Measure each variant of `model` against it, where it is. Only deep copies are run, in evaluation mode.

    inputs: a tensor, a tuple of arguments or a dict of keyword arguments. So is each batch of `calibration`.
    variants: such as ["dense", "bnb:kind=nf4"], or the same joined by commas.
    repeats: the number of timings, which by default suits the model and the machine's noise.

    A wrong call raises `UsageError`. A variant that raises becomes a failed row, but one that crashes or
    hangs takes this process with it, which `qplug run` guards against.
    """
    require_module(model)
    if repeats is not None and repeats < 1:
        raise UsageError(f"repeats must be 1 or more, not {repeats}")
    candidates = with_references(_inspect(variant.text) for variant in parse_variants(variants))
    device, settings, builder = model_device(model), Settings(seed=seed), ReportBuilder("run", None)
    workload = _workload(model, inputs, calibration)
    builder.learn(Facts(describe_device(device), describe_workload(type(model).__name__, workload, settings)))

    with forked_rng(device), tempfile.TemporaryDirectory(prefix="qplug-") as folder:
        scratch = Path(folder)
        plugins = _metric_plugins(builder)
        with refusing_calls_to(model):
            meter = ModelMeter(workload, settings, device, plugins, repeats=repeats, scratch=scratch)

        def measure(index: int, candidate: Candidate) -> Result:
            if candidate.status != "ok":
                return candidate.refusal()
            if not candidate.exports:
                return meter.variant(candidate)
            given = workload if candidate.needs_model else None
            return export(candidate.name, given, settings, scratch / f"export-{index}", scratch, repeats)

        builder.add(meter.baseline())
        for index, candidate in enumerate(candidates):
            try:
                builder.add(measure(index, candidate))
            except (Exception, SystemExit) as error:
                builder.add(Result(candidate.name, "failed", one_line(error)))
    return builder.report()


def _inspect(variant: str) -> Candidate:
    try:
        return inspect_variant(variant)
    except PluginError as error:
        return Candidate(variant, "failed", str(error))


def _workload(model: nn.Module, inputs: Any, calibration: Iterable[Any] | Calibration | None) -> Workload:
    # torch refuses to copy a tensor that carries a gradient graph, such as the weight under `weight_norm`.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in attributes if isinstance(value, torch.Tensor) and not value.is_leaf]
    try:
        baseline = copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed}).eval()
    except Exception as error:
        raise UsageError(
            f"qplug.compare works on deep copies, and this model cannot be copied: {one_line(error)}"
        ) from error
    args, kwargs = split_batch(inputs)
    if calibration is None:
        return Workload(baseline, args, kwargs)
    if isinstance(calibration, Calibration):
        return Workload(baseline, args, kwargs, calibration=lambda: calibration)
    # Listed now, since an iterator would serve only the first variant.
    batches = [calibration] if isinstance(calibration, torch.Tensor | Mapping) else list(calibration)
    return Workload(
        baseline, args, kwargs, calibration=functools.partial(Calibration, batches, "your batches")
    )


def _metric_plugins(builder: ReportBuilder) -> list[Plugin]:
    plugins = []
    for name in plugin_names(METRICS):
        try:
            plugins.append(load_plugin(METRICS, name))
        except PluginError as error:
            builder.warn(str(error))
    return plugins
