"""Chooses a tile."""

from __future__ import annotations

import functools

from qplug_kernels.int8.cuda.problem import Problem, ceil_div
from qplug_kernels.int8.cuda.tiles import SM80_TILES, SM90_TILES, Tile
from qplug_kernels.runtime import DeviceInfo


def candidate_tiles(problem: Problem, kernel: str, device: DeviceInfo) -> list[Tile]:
    if kernel == "sm90":
        return [tile for tile in SM90_TILES if tile.fits(problem, device.shared_bytes)]
    return [tile for tile in SM80_TILES if tile.fits(problem)]


@functools.lru_cache(maxsize=4096)
def choose_tile(problem: Problem, kernel: str, device: DeviceInfo) -> Tile:
    def cost(tile: Tile) -> int:
        channel_tiles, token_tiles = tile.counts(problem)
        return ceil_div(channel_tiles * token_tiles, device.multiprocessors) * (tile.rows + tile.tokens)

    tiles = candidate_tiles(problem, kernel, device)
    return min((t for t in tiles if not t.own_codes and getattr(t, "cluster_size", 1) == 1), key=cost)
