"""Means and shares of per-sample values, with their 95% intervals."""

from __future__ import annotations

import dataclasses
import math

import torch
from scipy import stats
from torch import Tensor

import qplug

# With fewer sequences than this, their tokens are cut into this many stretches.
_MIN_STRETCHES = 8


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
    if len(units) < 2:
        return qplug.Metric(name, float(centre), unit)
    stderr = float(units.std()) / math.sqrt(len(units))
    reach = float(stats.t.ppf(0.975, len(units) - 1)) * stderr
    low, high = (float((centre + step).clamp(*bounds)) for step in (-reach, reach))
    return qplug.Metric(name, float(centre), unit, low, high, stderr)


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
        metrics.append(qplug.Metric(f"accuracy_change{suffix}", change, low=low, high=high))
    return metrics
