"""Calls a model wherever it is: the baseline waits on the CPU when the GPU has no room for two."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def run_batch(model: nn.Module, batch: Any) -> Any:
    """The output for a tensor, a tuple of arguments or a dict of them."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    # A copy, in case the model writes into its input.
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device_of(model), copy=True), batch)
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)
