"""Chooses the kernel and the tile for a product. Nothing is timed, so a shape always gets the same.

Between 16 and 64 rows, a kernel's start and end (about 4 microseconds) and the uneven spread of clusters over
the multiprocessors keep it from the speed of memory.
"""

from __future__ import annotations

import functools
import math

from qplug_kernels.runtime import DeviceInfo
from qplug_kernels.runtime.params import ceil_div
from qplug_kernels.weight_only.layout import TILE_FEATURES
from qplug_kernels.weight_only.matvec import Format, Matvec
from qplug_kernels.weight_only.product import SOURCES, Shape
from qplug_kernels.weight_only.tiles import Sm80Tile, Sm90Tile, Tile
from qplug_kernels.weight_only.unpacking import Unpacking

SM80_TILES = (Sm80Tile(1, 16, depth=4), Sm80Tile(2, 16, depth=2), Sm80Tile(2, 64), Sm80Tile(2, 128))
SM90_TILES = (
    *(Sm90Tile(1, tokens, split, depth=64 // tokens) for tokens in (16, 32, 64) for split in (1, 2, 4, 6, 7)),
    # Codes of more than 4 bits fill a stage with fewer slices.
    *(Sm90Tile(1, 16, split, depth=2) for split in (1, 2, 4, 6, 7)),
    *(Sm90Tile(2, tokens, split, depth=2) for tokens in (16, 32, 64) for split in (1, 2, 4)),
    *(Sm90Tile(1, 128, split) for split in (1, 2, 3)),
    Sm90Tile(2, 128),
    Sm90Tile(1, 256, sharers=2),
)


def matvec_format(unpacking: Unpacking) -> Format:
    sizes = 2 * TILE_FEATURES, unpacking.band_bytes(2)
    return Format(SOURCES / "matvec.cu", "packed_matvec", *sizes, tuple(unpacking.macros().items()))


@functools.lru_cache(maxsize=4096)
def choose(shape: Shape, unpacking: Unpacking, kernel: str, device: DeviceInfo) -> Matvec | Tile:
    room = device.half_shared_bytes if kernel == "sm90" else device.shared_bytes
    if matvec := Matvec.fitting(matvec_format(unpacking), shape, device, room):
        return matvec

    def fits(tile: Tile) -> bool:
        return tile.blocks >= shape.sources and tile.takes(unpacking, device)

    if kernel == "sm80":
        tiles = list(filter(fits, SM80_TILES))
        return next((tile for tile in tiles if tile.tokens >= shape.tokens), tiles[-1])
    return min(filter(fits, SM90_TILES), key=lambda tile: _microseconds(tile, shape, device))


def _microseconds(tile: Sm90Tile, shape: Shape, device: DeviceInfo) -> float:
    """Roughly, for the busiest multiprocessor. Fitted to a language model's layers on an H100."""
    cluster = tile.split * tile.sharers
    # A cluster lies within one group of multiprocessors, so large ones leave about a tenth unused.
    usable = device.multiprocessors if cluster <= 2 else device.multiprocessors * 10 // 11
    blocks = ceil_div(math.prod(tile.counts(shape)) * cluster, usable)
    # Blocks that are resident together hide each other's latency, and share the rest.
    waves = ceil_div(blocks, tile.resident)
    for_each_slice = 0.11 * waves * tile.blocks + blocks * (0.09 * tile.blocks + 0.0015 * tile.tokens)
    return tile.steps(shape) * tile.depth * for_each_slice + waves * (1.5 + 0.25 * tile.split)
