"""Gives means, shares and other figures of samples with their 95% intervals."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import stats
from torch import Tensor

import qplug

# With fewer sequences than this, their tokens are cut into this many stretches.
_MIN_STRETCHES = 8
# The jackknife leaves out one of at most this many groups of samples at a time.
_MAX_GROUPS = 50

# Takes the indices of some samples, and gives the figure for those.
Statistic = Callable[[np.ndarray], float]


def mean(
    name: str,
    values: Tensor,
    unit: str = "",
    *,
    bounds: tuple[float, float] = (0, math.inf),
    sequences: int | None = None,
) -> qplug.Metric:
    """The mean of `values` [samples], with Student's interval. Rounding must not take it out of `bounds`.

    sequences: how many texts the values come from, if they are tokens'. Neighbouring tokens are alike, so the
        standard error then comes from the texts' means.
    """
    values = units = values.double()
    if sequences is not None:
        stretches = values.tensor_split(min(max(sequences, _MIN_STRETCHES), len(values)))
        units = torch.stack([stretch.mean() for stretch in stretches])
    centre = values.mean().clamp(*bounds)
    stderr = float(units.std()) / math.sqrt(len(units)) if len(units) > 1 else None
    metric = _with_interval(name, float(centre), stderr, len(units), bounds)
    return dataclasses.replace(metric, unit=unit, count=sequences or len(values))


def jackknife(name: str, count: int, statistic: Statistic, bounds: tuple[float, float]) -> qplug.Metric:
    """Give a figure of `count` samples that is no mean. Its interval shows how it moves without each."""
    every, groups = np.arange(count), min(count, _MAX_GROUPS)
    others = [statistic(every[every % groups != group]) for group in range(groups)] if groups > 1 else []
    stderr = math.sqrt((groups - 1) * np.var(others)) if others else None
    return dataclasses.replace(_with_interval(name, statistic(every), stderr, groups, bounds), count=count)


def with_change(
    name: str, count: int, ours: Statistic, theirs: Statistic | None, bounds: tuple[float, float]
) -> list[qplug.Metric]:
    """Give a figure, and its change from the baseline's on the same samples unless this is the baseline."""
    metrics = [jackknife(name, count, ours, bounds)]
    if theirs is not None:
        span = bounds[1] - bounds[0]
        metrics.append(
            jackknife(f"{name}_change", count, lambda kept: ours(kept) - theirs(kept), (-span, span))
        )
    return metrics


def _with_interval(
    name: str, value: float, stderr: float | None, units: int, bounds: tuple[float, float]
) -> qplug.Metric:
    """One sample has no standard error, and leaves every value possible."""
    reach = math.inf if stderr is None else float(stats.t.ppf(0.975, units - 1)) * stderr
    low, high = max(value - reach, bounds[0]), min(value + reach, bounds[1])
    return qplug.Metric(name, value, low=min(low, value), high=max(high, value), stderr=stderr)


def share(name: str, hits: Tensor, unit: str = "", *, sequences: int | None = None) -> qplug.Metric:
    """The share of `hits` [samples], with Wilson's interval: unlike Student's it has a width when all hit."""
    metric = mean(name, hits, unit, bounds=(0, 1), sequences=sequences)
    low, high = map(
        float, stats.binomtest(round(float(hits.sum())), len(hits)).proportion_ci(method="wilson")
    )
    if sequences is not None and metric.low is not None and metric.high is not None:
        low, high = min(low, metric.low), max(high, metric.high)
    return dataclasses.replace(metric, low=min(low, metric.value), high=max(high, metric.value))


def accuracies(right: Tensor, baseline_right: Tensor | None, suffix: str = "") -> list[qplug.Metric]:
    """`accuracy` of the scores [questions], and its change from the baseline's on the same questions.

    Most answers are the same in both, so the paired change is known far better than either accuracy.
    """
    metrics = [share(f"accuracy{suffix}", right)]
    if baseline_right is not None:
        changes = right.double() - baseline_right.double()
        change = float(changes.mean())
        # Agresti and Min's interval. Its two added answers keep it from vanishing where none changed.
        count = len(changes) + 2
        centre, squares = float(changes.sum()) / count, (float(changes.square().sum()) + 1) / count
        reach = float(stats.norm.ppf(0.975)) * math.sqrt((squares - centre**2) / count)
        low, high = max(min(centre - reach, change), -1), min(max(centre + reach, change), 1)
        paired = mean(f"accuracy_change{suffix}", changes, bounds=(-1, 1))
        metrics.append(dataclasses.replace(paired, low=low, high=high))
    return metrics
