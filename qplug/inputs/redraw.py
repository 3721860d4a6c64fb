"""Inputs like a workload's own, under another seed: the last resort where there is no data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qplug.inputs.batches import as_batch, map_tensors
from qplug.records import Workload


def redraw_inputs(workload: Workload, seed: int) -> Any:
    """One batch shaped like the workload's call.

    Floats are drawn with their tensor's mean and spread, and token ids from their tensor's range. What looks
    like structure and not like data stays: masks, single values, lengths and positions.
    """
    generator = torch.Generator().manual_seed(seed)
    batch = as_batch(workload.model, workload.args, workload.kwargs)
    return map_tensors(lambda tensor: _redraw(tensor, generator), batch)


def _redraw(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if tensor.is_complex() or len(tensor.unique()) <= 2 or not tensor.isfinite().all():
        return tensor
    if tensor.is_floating_point():
        spread, mean = torch.std_mean(tensor.detach().float().cpu())
        drawn = torch.randn(tensor.shape, generator=generator) * spread + mean
    elif tensor.ndim < 2 or (tensor.long().diff() >= 0).all():
        return tensor
    else:
        # Negative ids mark what a loss ignores, and index nothing.
        low, high = (max(int(bound), 0) for bound in tensor.aminmax())
        drawn = torch.randint(low, high + 1, tensor.shape, generator=generator)
    return torch.empty_like(tensor).copy_(drawn)
