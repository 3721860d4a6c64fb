"""Launches a kernel of a decoding step in one call, so that it starts while the one before it ends."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from qplug_kernels.runtime.compiler import KernelSpec
from qplug_kernels.runtime.launch import Extent, Launch, PlanCache, load_kernel

_launches: PlanCache[Launch] = PlanCache()


def launch_overlapped(
    spec: KernelSpec,
    device: torch.device,
    params: type[ctypes.Structure],
    grid: Extent,
    block: int,
    shared_bytes: int = 0,
    /,
    **fields: Any,
) -> None:
    """Give every field each time. A tensor stands for its address, and a mapping for a nested structure."""
    key = (spec, device, grid, block, shared_bytes)
    launch = _launches.plans.get(key) or _launches.add(
        key, Launch(load_kernel(spec, device, shares=True), params, grid, block, shared_bytes, overlap=True)
    )
    _fill(launch.params, fields)
    launch()


def _fill(structure: Any, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _fill(getattr(structure, name), value)
        else:
            setattr(structure, name, value.data_ptr() if isinstance(value, torch.Tensor) else value)
