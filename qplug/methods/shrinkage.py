"""Keeps a backend from fitting the accidents of too little calibration data."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from qplug.records import Statistics

# With fewer rows, even the range of each feature is mostly chance.
MIN_SAMPLES = 16
# From this many rows on, a feature that looks quiet is taken to be so.
_AMPLE_SAMPLES = 256
# Backends rank features by the diagonal, so one that was active at all is raised by this factor at most.
_MAX_RAISED = 16
# From this many rows for each feature on, fitting a Hessian's noise costs a few percent at worst.
_AMPLE_FOR_EACH_FEATURE = 8


def has_too_few_samples(statistics: Statistics) -> bool:
    return statistics.samples is not None and statistics.samples < MIN_SAMPLES


def trusted(statistics: Statistics) -> Statistics | None:
    """As much of the statistics as their samples bear out, which may be nothing."""
    samples, amax, hessian = statistics.samples, statistics.amax, statistics.hessian
    if samples is None:
        return statistics
    if has_too_few_samples(statistics):
        return None
    if hessian is not None and samples < _AMPLE_FOR_EACH_FEATURE * len(hessian):
        hessian = _shrunk(hessian, samples)
        energy = hessian.diagonal()
        raised = _raised(energy, samples)
        energy.copy_(raised.where(energy == 0, raised.clamp(max=_MAX_RAISED * energy)))
    # Halves of the data that repeat one another would agree on a move that so few rows cannot bear out.
    drift = None if (drift := statistics.drift) is None else drift * (samples / (samples + drift.shape[-2]))
    amax = None if amax is None else _raised(amax, samples)
    return replace(statistics, amax=amax, hessian=hessian, drift=drift)


def _raised(levels: Tensor, samples: int) -> Tensor:
    """[C], with the quietest features raised to the level of the next: the fewer the rows, the more of them.

    A feature that is seldom active looks quiet by chance. What backends gain from is the few loud ones.
    """
    if samples >= _AMPLE_SAMPLES:
        return levels
    return levels.clamp(min=levels.quantile(0.95 * (1 - samples / _AMPLE_SAMPLES)))


def _shrunk(hessian: Tensor, samples: int) -> Tensor:
    """A copy of [K, K] with its correlations scaled down by the share of their energy that is noise.

    Each correlation of independent features has a variance of 1 / samples. So these give a diagonal, while
    strongly correlated features, as trained models have, keep nearly all.
    """
    diagonal = hessian.diagonal()
    scale = diagonal.rsqrt().nan_to_num_(posinf=0)
    shrunk = (hessian * scale).mul_(scale[:, None]).fill_diagonal_(0)
    live = int(diagonal.count_nonzero())
    noise, energy = live * (live - 1) / samples, float(shrunk.square_().sum())
    torch.mul(hessian, 1 - noise / energy if energy > noise else 0, out=shrunk)
    shrunk.diagonal().copy_(diagonal)
    return shrunk
