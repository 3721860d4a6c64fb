"""Inputs like a workload's own, under another seed: the last resort where there is no data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qplug.inputs.batches import as_batch, map_tensors
from qplug.records import Workload

# Fewer values than this cannot show that they have no structure.
_MIN_NOISE_VALUES = 64
_MAX_STANDARD_ERRORS = 5


def redraw_inputs(workload: Workload, seed: int) -> Any:
    """One batch shaped like the workload's call.

    Floats are drawn with their tensor's mean and spread, and token ids from their tensor's range. What looks
    like structure and not like data stays: masks, single values, lengths and positions.
    """
    generator = torch.Generator().manual_seed(seed)
    batch = as_batch(workload.model, workload.args, workload.kwargs)
    return map_tensors(lambda tensor: _redraw(tensor, generator), batch)


def inputs_are_noise(workload: Workload) -> bool:
    """Whether the workload's own inputs are random too, so that redrawing them loses nothing."""
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(note, as_batch(workload.model, workload.args, workload.kwargs))
    large = [each for each in tensors if each.numel() >= _MIN_NOISE_VALUES and _is_data(each)]
    return bool(large) and all(map(_is_noise, large))


def _is_noise(tensor: Tensor) -> bool:
    """Real data is skewed, as token ids are, or has outliers, or has neighbours of like value or size."""
    values = _standardized(tensor.detach().cpu().double())
    root = values.numel() ** 0.5
    scores = [values.pow(3).mean().abs() * root / 6**0.5, (values.pow(4).mean() - 3) * root / 24**0.5]
    for each in (values, _standardized(values.abs())):
        for axis, length in enumerate(each.shape):
            pairs = each.narrow(axis, 0, length - 1) * each.narrow(axis, 1, length - 1)
            scores.append(pairs.sum().abs() / max(pairs.numel(), 1) ** 0.5)
    return all(score < _MAX_STANDARD_ERRORS for score in scores)


def _standardized(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std()


def _is_data(tensor: Tensor) -> bool:
    if tensor.is_complex() or len(tensor.unique()) <= 2 or not tensor.isfinite().all():
        return False
    return tensor.is_floating_point() or (tensor.ndim > 1 and bool((tensor.long().diff() < 0).any()))


def _redraw(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not _is_data(tensor):
        return tensor
    if tensor.is_floating_point():
        spread, mean = torch.std_mean(tensor.detach().float().cpu())
        drawn = torch.randn(tensor.shape, generator=generator) * spread + mean
    else:
        # Negative ids mark what a loss ignores, and index nothing.
        low, high = (max(int(bound), 0) for bound in tensor.aminmax())
        drawn = torch.randint(low, high + 1, tensor.shape, generator=generator)
    return torch.empty_like(tensor).copy_(drawn)
