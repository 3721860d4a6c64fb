"""Estimates the effect of every choice of a menu, building no model for those that only round weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qplug.compress.holders import opened
from qplug.inputs.batches import map_tensors, model_device, run_batch
from qplug.measure.outputs import class_scores
from qplug.records import Calibration, Workload
from qplug.run.piecewise import Piecewise
from qplug.tune.effects import MAX_BATCHES, judged_batches
from qplug.tune.goal import LimitMetric
from qplug.tune.menu import Menu
from qplug.tune.sampled_effects import sample_effects
from qplug.tune.sensitivity import Progress, Sensitivity, find_sensitivities

# By variant, and then by layer.
Effects = Mapping[str, Mapping[str, float]]

# A layer that the data never reaches is taken to be more delicate for its size than this share of the rest.
_UNKNOWN_QUANTILE = 0.9


@torch.no_grad()
def loss_metric(workload: Workload, calibration: Calibration) -> LimitMetric:
    """Name what "the least loss" means: KL for a model that predicts, and else the output's error."""
    if workload.task == "causal-lm":
        return "kl"
    # A detector's class scores say nothing of where its boxes lie.
    if workload.task == "detector":
        return "rel_error"
    output = run_batch(workload.model, calibration.batches[0])
    return "rel_error" if class_scores(output, workload.task) is None else "kl"


def sampled_estimates(
    menu: Menu,
    workload: Workload,
    calibration: Calibration,
    metric: LimitMetric,
    progress: Callable[[str], Progress],
    large: Piecewise | None = None,
) -> dict[str, dict[str, float]]:
    """Estimate the choices that have a `rounding`, on the layers that the data reaches."""
    layers = {
        name for name, own in menu.choices.items() if any(each.rounding is not None for each in own.values())
    }
    if not layers:
        return {}
    # A batch costs about twice as much here as in calibration, and the search should not cost much more.
    count = min(MAX_BATCHES, max(2, math.ceil(len(calibration.batches) / 2)))
    batches = judged_batches(calibration.batches, count)
    found = _sensitivities(
        workload.model, layers, batches, metric, progress("finding each layer's effect"), large
    )
    uses_data = not calibration.random or workload.random_weights
    return sample_effects(menu, found, uses_data, progress("rounding samples in each format"))


def unreached_units(menu: Menu, reached: Collection[str]) -> list[tuple[str, ...]]:
    """An expert that no token was routed to is judged with the others of its stack."""
    return [unit for unit in menu.units if not any(name in reached for name in unit)]


def with_guesses(menu: Menu, effects: Effects, layers: Collection[str]) -> Effects:
    """Add effects for layers that the data says nothing about. As zeros, they would get the fewest bits."""
    guessed = {variant: dict(own) for variant, own in effects.items()}
    rates = [
        effect / menu.weights(name) / _noise(menu, name, variant)
        for variant, own in effects.items()
        for name, effect in own.items()
        if math.isfinite(effect)
    ]
    rate = (float(np.quantile(rates, _UNKNOWN_QUANTILE)) if rates else 0) or 1
    for name in layers:
        for variant in menu.choices[name]:
            guessed.setdefault(variant, {})[name] = rate * menu.weights(name) * _noise(menu, name, variant)
    return guessed


def _noise(menu: Menu, name: str, variant: str) -> float:
    """Each further bit quarters the squared error of rounding."""
    return math.pow(4, -min(8 * menu.choices[name][variant].packed.bytes / menu.weights(name), 16))


def _sensitivities(
    model: nn.Module,
    layers: Collection[str],
    batches: Sequence[Any],
    metric: LimitMetric,
    progress: Progress,
    large: Piecewise | None,
) -> dict[str, list[Sensitivity]]:
    device = large.lent_to if large else None
    # A CPU without 16-bit instructions takes thirty times as long over a backward pass in 16 bits.
    if (device or model_device(model)).type == "cpu" and any(map(_is_narrow, model.parameters())):
        wide = ((id(each), nn.Parameter(_widened(each.data), False)) for each in model.parameters())
        shared = {key: large.store.keep(each) if large else each for key, each in wide}
        model, batches = copy.deepcopy(model, shared).float(), map_tensors(_widened, list(batches))
    with opened(model, tables=True):
        return find_sensitivities(
            model, layers, batches, metric, progress, by_block=bool(large), device=device
        )


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_narrow(tensor) else tensor
