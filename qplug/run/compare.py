"""`qplug.compare`: the comparison of `qplug run`, for a live model in the caller's own process.

It runs there, on deep copies, since a live model may not be picklable.
"""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qplug.compress.walk import require_module
from qplug.errors import PluginError, UsageError, one_line
from qplug.inputs.batches import forked_rng, model_device, split_batch
from qplug.inputs.text import task_of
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
from qplug.run.workloads import describe_workload, ready_to_run
from qplug.variants.syntax import parse_variants


@torch.inference_mode(False)
def compare(
    model: nn.Module | Workload,
    inputs: Any = None,
    variants: str | Iterable[str] | None = None,
    calibration: Iterable[Any] | Calibration | None = None,
    *,
    repeats: int | None = None,
    seed: int = 0,
    tasks: str | None = None,
) -> Report:
    """Measure each variant of `model` against it, where it is. Only deep copies are run, in evaluation mode.

    inputs: a tensor, a tuple of arguments or a dict of keyword arguments. So is each batch of `calibration`.
        A causal language model of transformers is also evaluated on them. With a `Workload` in place of the
        model, leave them out: `compare(workload, variants)`.
    variants: such as ["dense", "bnb:kind=nf4"], or the same joined by commas.
    repeats: the number of timings, which by default suits the model and the machine's noise.
    tasks: as for `--tasks`. They need a `Workload` with a tokenizer, as `qplug.text_workload` gives.

    A wrong call raises `UsageError`. A variant that raises becomes a failed row, but one that crashes or
    hangs takes this process with it, which `qplug run` guards against.
    """
    if isinstance(model, Workload) and variants is None:
        inputs, variants = None, inputs
    if variants is None or (isinstance(model, Workload) and inputs is not None):
        raise UsageError("write qplug.compare(model, inputs, variants) or qplug.compare(workload, variants)")
    given = model if isinstance(model, Workload) else _workload_of(model, inputs)
    model = given.model
    require_module(model)
    if repeats is not None and repeats < 1:
        raise UsageError(f"repeats must be 1 or more, not {repeats}")
    candidates = with_references(_inspect(variant.text) for variant in parse_variants(variants))
    device, settings = model_device(model), Settings(seed=seed, tasks=tasks)
    builder = ReportBuilder("run", None)
    workload = _with_calibration(ready_to_run(_copied(given), "the workload"), calibration)
    description = describe_workload(type(model).__name__, workload, settings)
    builder.learn(Facts(describe_device(device), description, workload.warnings))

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
            needed = workload if candidate.needs_model else None
            return export(candidate.name, needed, settings, scratch / f"export-{index}", scratch, repeats)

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


def _workload_of(model: nn.Module, inputs: Any) -> Workload:
    workload = Workload(model, *split_batch(inputs))
    tokens = workload.kwargs.get("input_ids", next(iter(workload.args), None))
    is_text = isinstance(tokens, torch.Tensor) and tokens.ndim == 2 and not tokens.is_floating_point()
    if is_text and tokens.shape[1] > 1 and hasattr(model, "can_generate") and task_of(model) == "causal-lm":
        return replace(workload, task="causal-lm", evaluation=[inputs])
    return workload


def _copied(workload: Workload) -> Workload:
    model = workload.model
    # torch refuses to copy a tensor that carries a gradient graph, such as the weight under `weight_norm`.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in attributes if isinstance(value, torch.Tensor) and not value.is_leaf]
    try:
        baseline = copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed}).eval()
    except Exception as error:
        raise UsageError(
            f"qplug.compare works on deep copies, and this model cannot be copied: {one_line(error)}"
        ) from error
    return replace(workload, model=baseline)


def _with_calibration(workload: Workload, calibration: Iterable[Any] | Calibration | None) -> Workload:
    if calibration is None:
        # Sampling it from a model can take minutes, and every variant should see the same.
        return replace(workload, calibration=workload.calibration and _made_once(workload.calibration))
    if isinstance(calibration, Calibration):
        return replace(workload, calibration=lambda: calibration)
    # Listed now, since an iterator would serve only the first variant.
    batches = [calibration] if isinstance(calibration, torch.Tensor | Mapping) else list(calibration)
    return replace(workload, calibration=functools.partial(Calibration, batches, "your batches"))


def _made_once(make: Callable[[], Calibration]) -> Callable[[], Calibration]:
    @functools.cache
    def made() -> Calibration:
        data = make()
        return replace(data, batches=list(data.batches))

    return made


def _metric_plugins(builder: ReportBuilder) -> list[Plugin]:
    plugins = []
    for name in plugin_names(METRICS):
        try:
            plugins.append(load_plugin(METRICS, name))
        except PluginError as error:
            builder.warn(str(error))
    return plugins
