"""Estimates of time, which choose a kernel's tile and decide between sparse and dense."""

from __future__ import annotations

import math
from dataclasses import dataclass

from qplug_kernels.bsr.schedule import Schedule
from qplug_kernels.bsr.tiles import Tile
from qplug_kernels.bsr.weight import BsrWeight
from qplug_kernels.runtime import DeviceInfo

_REFERENCE_SLOWDOWN = {16: 3.8, 32: 2.7, 64: 2.3, 128: 2.3}


@dataclass(frozen=True)
class Work:
    groups: int
    steps: int
    blocks: int

    @classmethod
    def of(cls, schedule: Schedule, shape: tuple[int, int]) -> Work:
        return cls(len(schedule.rows), len(schedule.steps), int(schedule.block_counts.sum()))


def kernel_us(tile: Tile, work: Work, tokens: int, device: DeviceInfo) -> float:
    waves = math.ceil(work.groups * math.ceil(tokens / tile.tokens) / device.multiprocessors)
    fetched = (work.steps * tile.tokens + work.blocks * tile.block) * tile.block * 2 / work.groups
    return 3 + waves * (1 + fetched / 55e3)


def dense_beats_kernel(sparse_us: float, shape: tuple[int, int], tokens: int, device: DeviceInfo) -> bool:
    return sparse_us > 3 + math.prod(shape) * max(2 * tokens / 700e6, 2 / 2.8e6)


def dense_beats_reference(weight: BsrWeight) -> bool:
    return weight.values.device.type != "cpu" or (1 - weight.sparsity) * _REFERENCE_SLOWDOWN[weight.block] > 1
