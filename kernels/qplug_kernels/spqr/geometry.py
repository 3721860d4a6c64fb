"""Decides how the fused matvec divides a layer among blocks and warps, and when to use a GEMM."""

from __future__ import annotations

from dataclasses import dataclass

from qplug_kernels.runtime import DeviceInfo
from qplug_kernels.runtime.params import ceil_div
from qplug_kernels.spqr.packing import TILE

BLOCK_ROWS = (1, 2, 4, 8)
# These are matvec.cu's.
_MAX_WARPS = 16
_STEP_TILES = 4
_BATCH_TILES = 16
_BATCH_BYTES = 2432
_STATIC_BYTES_PER_ROW = 1280
# Each pass over the weights serves one block of input rows. Beyond this many, decoding once costs less.
_MAX_PASSES = 4


@dataclass(frozen=True)
class MatvecGeometry:
    """`block_rows` input rows lie in shared memory, `staged_stride` halves apart."""

    block_rows: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    slice_tiles: int
    staged_stride: int
    shared_bytes: int


def choose_geometry(rows: int, columns: int, input_rows: int, device: DeviceInfo) -> MatvecGeometry | None:
    """Plan the launch for a padded [rows, columns] weight, or return `None` to have it decoded for a GEMM."""
    bands, tiles = rows // TILE, columns // TILE
    waves = ceil_div(bands, device.multiprocessors * _MAX_WARPS)
    blocks = min(bands, waves * device.multiprocessors)
    block_bands = ceil_div(bands, blocks)
    slice_tiles = ceil_div(tiles, _MAX_WARPS // block_bands * _STEP_TILES) * _STEP_TILES
    slices = ceil_div(tiles, slice_tiles)

    # Half a group further on, two input rows fall in different banks of shared memory.
    stride = columns + TILE // 2
    # A warp's last batch may reach past the last row. It discards what it reads there.
    fixed_bytes = block_bands * slices * _BATCH_BYTES + 2 * _BATCH_TILES * TILE
    most_rows = (device.shared_bytes - fixed_bytes) // (2 * stride + _STATIC_BYTES_PER_ROW)
    fitting = [count for count in BLOCK_ROWS if count <= most_rows]
    if not fitting or input_rows > _MAX_PASSES * fitting[-1]:
        return None
    block_rows = next((count for count in fitting if count >= input_rows), fitting[-1])
    grid, block = (blocks, ceil_div(input_rows, block_rows), 1), (32, slices, block_bands)
    return MatvecGeometry(block_rows, grid, block, slice_tiles, stride, fixed_bytes + 2 * stride * block_rows)
