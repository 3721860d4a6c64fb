"""Estimates of time, which choose a kernel's tile and decide between sparse and dense.

The constants are least-squares fits to device times on an H100, over each block size, 320 to 8,192 features,
16 to 65,536 tokens and 10% to 95% sparsity. Estimates are only ever compared with each other, so they leave
out what all paths share: moving the input and the output through memory. Other GPUs get the H100's constants
for each multiprocessor, which is a guess.

Host time never argues for dense: one prepared launch costs the host less than `F.linear` does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from qplug_kernels.bsr.schedule import Schedule
from qplug_kernels.bsr.tiles import ELEMENT_BYTES, Tile
from qplug_kernels.bsr.weight import BsrWeight


@dataclass(frozen=True)
class _KernelCosts:
    """Times are in microseconds, on one multiprocessor."""

    launch: float
    tile: float
    output_element: float
    stage: float
    row_of_stage: float  # the test of each row's bit, whether it is set or not
    operand_element: float  # for each token and input feature of a block, times the block's side plus 32
    later_tile_share: float  # below 1 where several tiles share a multiprocessor
    l2_bytes_per_us: float


_KERNELS = {
    "sm90": _KernelCosts(2.1, 0.40, 3.3e-5, 0.123, 0.0107, 1.96e-7, 1.03, 73e3),
    "sm80": _KernelCosts(3.5, 0.0, 0.0, 0.112, 0.0448, 6.9e-7, 0.42, 44e3),
}
_DENSE_LAUNCH_US = 3.2
# For each multiprocessor.
_DENSE_PRODUCTS_PER_US = 3.14e6
_DENSE_ACTIVATIONS_PER_US = 34e3
_MEMORY_BYTES_PER_US = 22e3
# Where sparse and dense are close, a kernel's estimate is within this factor of its time.
_UNCERTAINTY = 1.08
# The reference's time for each stored block on a CPU, over that of a dense product, for a few hundred tokens.
_REFERENCE_SLOWDOWN = {16: 4.5, 32: 3.5, 64: 3.0, 128: 3.0}


@dataclass(frozen=True)
class Work:
    """What a schedule asks of one tile: (steps, blocks) of the longest group, and their means over all."""

    groups: int
    longest: tuple[float, float]
    mean: tuple[float, float]

    @classmethod
    def of(cls, schedule: Schedule) -> Work:
        steps, blocks = schedule.step_offsets.diff().tolist(), schedule.block_counts.tolist()
        groups = len(steps)
        return cls(groups, (steps[0], blocks[0]), (sum(steps) / groups, sum(blocks) / groups))


def kernel_us(tile: Tile, work: Work, tokens: int, multiprocessors: int) -> float:
    costs, block = _KERNELS[tile.family], tile.block

    def tile_us(steps: float, blocks: float) -> float:
        stepping = steps * block / tile.depth * (costs.stage + costs.row_of_stage * tile.rows)
        multiplying = blocks * tile.tokens * block * (block + 32) * costs.operand_element
        storing = tile.tokens * tile.rows * block * costs.output_element
        return costs.tile + storing + _overlapped(stepping, multiplying, power=1.5)

    steps, blocks = work.mean
    tiles_each = work.groups * math.ceil(tokens / tile.tokens) / multiprocessors
    later_tiles = (math.ceil(tiles_each) - 1) * costs.later_tile_share
    computing = tile_us(*work.longest) + later_tiles * tile_us(steps, blocks)
    weight_bytes = blocks * block * block * ELEMENT_BYTES
    activation_bytes = (steps + tile.rows) * min(tile.tokens, tokens) * block * ELEMENT_BYTES
    from_l2 = tiles_each * (weight_bytes + activation_bytes) / costs.l2_bytes_per_us
    from_memory = work.groups * weight_bytes / multiprocessors / _MEMORY_BYTES_PER_US
    return costs.launch + _overlapped(computing, from_l2, from_memory, power=4)


def dense_beats_kernel(sparse_us: float, shape: tuple[int, int], tokens: int, multiprocessors: int) -> bool:
    """A tie goes to dense, so that the default is never much slower than the layer that it replaced."""
    weights = math.prod(shape)
    computing = tokens * (weights / _DENSE_PRODUCTS_PER_US + sum(shape) / _DENSE_ACTIVATIONS_PER_US)
    from_memory = weights * ELEMENT_BYTES / _MEMORY_BYTES_PER_US
    return _DENSE_LAUNCH_US + max(computing, from_memory) / multiprocessors < sparse_us * _UNCERTAINTY


def dense_beats_reference(weight: BsrWeight) -> bool:
    """On a GPU the reference's many small launches lose at any sparsity."""
    return not weight.values.is_cpu or (1 - weight.sparsity) * _REFERENCE_SLOWDOWN[weight.block] > 1


def _overlapped(*times: float, power: float) -> float:
    """The time of activities that overlap in part: their sum at a power of 1, and near the longest at 4."""
    return math.pow(sum(time**power for time in times), 1 / power)
