"""Launches a kernel of a decoding step in one call, so that it starts while the one before it ends."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from qplug_kernels.runtime.compiler import KernelSpec
from qplug_kernels.runtime.device import DeviceInfo
from qplug_kernels.runtime.launch import Extent, Launch, PlanCache, load_kernel

# This much of a block's half is left for the shared memory that its kernel declares itself.
_STATIC_BYTES = 8192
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
    """Give every field each time. A tensor stands for its address."""
    key = (spec, device, grid, block, shared_bytes)
    launch = _launches.plans.get(key) or _launches.add(
        key, Launch(load_kernel(spec, device, shares=True), params, grid, block, shared_bytes, overlap=True)
    )
    launch.params.__init__(**with_addresses(fields))
    launch()


def with_addresses(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a structure, with each tensor's address in its place."""
    return {
        name: value.data_ptr() if isinstance(value, torch.Tensor) else value for name, value in fields.items()
    }


def one_block_each(blocks: int, shared_bytes: int, device: DeviceInfo) -> tuple[int, int]:
    """Raise a small grid and its shared memory, so that each multiprocessor gives it exactly half its room.

    The blocks of the next kernel go wherever there is room. A product whose blocks land two to a
    multiprocessor takes twice as long, and so does each one after it. Idle blocks must therefore hold their
    places until the kernel in front has finished.
    """
    if blocks > device.multiprocessors:
        return blocks, shared_bytes
    return device.multiprocessors, max(shared_bytes, device.half_shared_bytes - _STATIC_BYTES)
