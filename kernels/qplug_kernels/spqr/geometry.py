"""How the fused matvec divides a layer among blocks and warps, and when a GEMM is the better choice."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from qplug_kernels.runtime import DeviceInfo
from qplug_kernels.spqr.packing import TILE

BLOCK_ROWS = (1, 2, 4, 8)
# These four are matvec.cu's.
_MAX_WARPS = 16
_STEP_TILES = 4
_BATCH_TILES = 16
_STATIC_SHARED_BYTES = 12 << 10
# Each pass over the weights serves one block of input rows. Beyond this many, decoding once costs less.
_MAX_PASSES = 4
_PREFETCH_BYTES = 1 << 20


@dataclass(frozen=True)
class MatvecGeometry:
    """`block_rows` input rows lie in shared memory, `staged_stride` halves apart."""

    block_rows: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    slice_tiles: int
    staged_stride: int
    staged_bytes: int
    prefetch_bytes: int


def choose_geometry(
    rows: int, columns: int, input_rows: int, dtype: torch.dtype, device: DeviceInfo
) -> MatvecGeometry | None:
    """The launch for a padded [rows, columns] weight, or `None` if it should be decoded for a GEMM."""
    # Half a group further on, two input rows fall in different banks of shared memory.
    stride = columns + TILE // 2
    # A warp's last batch may reach past the last row. It discards what it reads there.
    sizes = {count: 2 * (count * stride + _BATCH_TILES * TILE) for count in BLOCK_ROWS}
    fitting = [count for count, size in sizes.items() if size + _STATIC_SHARED_BYTES <= device.shared_bytes]
    block_rows = next((count for count in fitting if count >= input_rows), fitting[-1])
    passes = _ceil_div(input_rows, block_rows)
    if dtype == torch.float32 or passes > _MAX_PASSES:
        return None

    bands = rows // TILE
    waves = _ceil_div(bands, device.multiprocessors * _MAX_WARPS)
    blocks = min(bands, waves * device.multiprocessors)
    block_bands = _ceil_div(bands, blocks)
    slices = _MAX_WARPS // block_bands
    slice_tiles = _ceil_div(columns // TILE, slices * _STEP_TILES) * _STEP_TILES
    return MatvecGeometry(
        block_rows,
        (blocks, passes, 1),
        (32, slices, block_bands),
        slice_tiles,
        stride,
        sizes[block_rows],
        _PREFETCH_BYTES,
    )


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
