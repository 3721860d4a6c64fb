"""The layers of `qplug bench bsr`."""

from __future__ import annotations

import math

import torch

from qplug.backends import ResolvedVariant
from qplug.results import Case
from qplug.run.bench_layers import BenchLayer, random_linear


def make_layer(
    layer: Case, variant: ResolvedVariant, device: torch.device, dtype: torch.dtype, seed: int
) -> BenchLayer:
    """A square layer in which the share `sparsity` of the blocks, chosen at random, is zero."""
    size, block = int(layer["size"]), int(layer["block"])
    side = math.ceil(size / block)
    ranks = torch.randperm(side * side, generator=torch.Generator().manual_seed(seed)).view(side, side)
    pruned = (ranks < round(float(layer["sparsity"]) * side * side)).to(device)
    owners = torch.arange(size, device=device) // block
    baseline = random_linear(size, size, device, dtype, seed)
    baseline.weight.masked_fill_(pruned[owners][:, owners], 0)
    return BenchLayer(baseline, exact=variant.variant.backend == "bsr")
