"""Chooses a tile by estimating its time from the work and the traffic that it causes.

The constants were fitted on an H100, for sm80 as well, by benchmarks/fit_int8_costs.py. There L2 delivers
about 28 bytes a clock to each multiprocessor, which bounds the 2:4 kernel. Clusters of four leave
multiprocessors idle, and gain nothing. There is no split-K.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from qplug_kernels.int8.cuda.problem import Problem, RowShare
from qplug_kernels.int8.cuda.tiles import (
    SM80_GATED_TILES,
    SM80_TILES,
    SM90_GATED_TILES,
    SM90_TILES,
    Sm80Tile,
    Sm90Tile,
    Tile,
)
from qplug_kernels.runtime import DeviceInfo
from qplug_kernels.runtime.params import ceil_div


@dataclass(frozen=True)
class Costs:
    """Nanoseconds on one multiprocessor, unless a field says otherwise."""

    dense_product: float  # for each 1,024 sums, over 128 features
    sparse_product: float
    instruction: float  # for each 64 weight rows of those, whatever the tokens
    stage: float  # the least that 128 features take, however small the tile
    fetch: float  # for each KiB that arrives
    l2_read: float  # for each KiB that it asks of L2, while all multiprocessors do the same
    l2_weights: float  # how much dearer a KiB of weights is there than a KiB of activations
    convert: float  # for each 1,024 outputs of one team
    write: float  # for each 1,024 outputs, while all multiprocessors write
    tile: float  # to start a tile
    cluster: float  # to start and end as a cluster
    quantize_launch: float  # for a quantize pass of its own
    quantize_pass: float  # for each 1,024 inputs of that pass, on the whole device
    own_round: float  # for each round of rows that a block quantizes itself
    own_input: float  # for each 1,024 inputs of those


# `benchmarks/fit_int8_costs.py` fits these. Only their ratios matter.
COSTS = {
    "sm90": Costs(
        dense_product=22.1,
        sparse_product=8.95,
        instruction=44.4,
        stage=106.0,
        fetch=1.85,
        l2_read=13.0,
        l2_weights=1.29,
        convert=51.2,
        write=34.7,
        tile=223.0,
        cluster=1070.0,
        quantize_launch=1150.0,
        quantize_pass=0.794,
        own_round=103.0,
        own_input=81.1,
    ),
    "sm80": Costs(
        dense_product=26.8,
        sparse_product=11.1,
        instruction=43.2,
        stage=46.2,
        fetch=2.39,
        l2_read=2.77,
        l2_weights=2.03,
        convert=248.0,
        write=231.0,
        tile=1620.0,
        cluster=500.0,
        quantize_launch=872.0,
        quantize_pass=1.02,
        own_round=219.0,
        own_input=52.7,
    ),
}
# A gate makes converting an output about this much dearer.
_GATE_WORK = 4
# Decoding waits for the host, where a second launch costs more than it can save on the device.
_DECODING_TOKENS = 8


def candidate_tiles(problem: Problem, kernel: str, device: DeviceInfo) -> list[Tile]:
    if kernel == "sm90":
        sm90 = SM90_TILES + (SM90_GATED_TILES if problem.gate else ())
        return [tile for tile in sm90 if tile.fits(problem, device.shared_bytes)]
    sm80 = SM80_TILES + (SM80_GATED_TILES if problem.gate else ())
    return [tile for tile in sm80 if tile.fits(problem)]


@functools.lru_cache(maxsize=4096)
def choose_tile(problem: Problem, kernel: str, device: DeviceInfo) -> Tile:
    tiles = candidate_tiles(problem, kernel, device)
    if problem.tokens <= _DECODING_TOKENS:
        tiles = [tile for tile in tiles if tile.own_codes] or tiles
    return min(tiles, key=lambda tile: estimate(problem, tile, device, COSTS[kernel]))


def estimate(problem: Problem, tile: Tile, device: DeviceInfo, costs: Costs) -> float:
    """Nanoseconds for the whole layer, leaving out what is the same for every tile."""
    if isinstance(tile, Sm90Tile):
        time = _estimate_sm90(problem, tile, device, costs)
    else:
        time = _estimate_sm80(problem, tile, device, costs)
    if tile.own_codes:
        return time
    return time + costs.quantize_launch + costs.quantize_pass * problem.tokens * problem.features / 1024


def _estimate_sm90(problem: Problem, tile: Sm90Tile, device: DeviceInfo, costs: Costs) -> float:
    clusters = tile.clusters(problem, device.multiprocessors)
    tiles_each = ceil_div(math.prod(tile.counts(problem)), clusters)
    waves = ceil_div(clusters * tile.cluster_size, device.multiprocessors)
    load = min(1.0, math.prod(tile.counts(problem)) * tile.cluster_size / tiles_each / device.multiprocessors)

    weight_bytes = tile.rows * (80 if problem.sparse else 128)
    token_bytes = tile.stage_bytes(problem) - weight_bytes
    from_l2 = costs.l2_weights * weight_bytes / tile.cluster[1] + token_bytes / tile.cluster[0]
    stage = _stage(problem, tile, costs, tile.stage_bytes(problem), from_l2 * load)
    main_loop = costs.tile + tile.depth(problem) * stage
    convert, write = _epilogue(problem, tile, costs, tile.tokens, load)
    epilogue = _slowest(convert, write)
    # Alternating teams hide each epilogue but the last, as far as L2 has time for both reads and writes.
    l2_time = tile.depth(problem) * costs.l2_read * from_l2 * load / 1024 + write
    pace = max(main_loop, (main_loop + convert) / 2, l2_time) if tile.alternating else main_loop + epilogue
    start = (costs.cluster if tile.cluster_size > 1 else 0) + _own_quantize(problem, tile, costs)
    return waves * (start + main_loop + epilogue + (tiles_each - 1) * pace)


def _estimate_sm80(problem: Problem, tile: Sm80Tile, device: DeviceInfo, costs: Costs) -> float:
    tiles = math.prod(tile.counts(problem))
    tiles_each = ceil_div(tiles, device.multiprocessors)
    # Blocks that share a multiprocessor hide each other's waits and epilogues.
    together = min(tiles_each, 2 // tile.teams, device.shared_bytes // tile.shared_bytes(problem))
    load = tiles / tiles_each / device.multiprocessors

    # L2 takes as long over a short run of a row as over a whole line.
    weight_lines = 2 / min(tile.depth, 4 if problem.sparse else 2)
    token_lines = 0 if tile.own_codes else 2 / min(tile.depth, 2)
    fetched = 128 * (tile.rows * weight_lines + tile.tokens * token_lines)
    from_l2 = 128 * (costs.l2_weights * tile.rows * weight_lines + tile.tokens * token_lines)
    stage = _stage(problem, tile, costs, fetched, from_l2 * load, hidden=together)
    main_loop = problem.taps * problem.tap_features / 128 * stage
    epilogue = _slowest(*_epilogue(problem, tile, costs, tile.team_tokens, load))
    return tiles_each * (main_loop + (costs.tile + _own_quantize(problem, tile, costs) + epilogue) / together)


def _stage(
    problem: Problem, tile: Tile, costs: Costs, fetched: float, from_l2: float, hidden: int = 1
) -> float:
    product = costs.sparse_product if problem.sparse else costs.dense_product
    multiply = product * tile.rows * tile.tokens / 1024 + costs.instruction * tile.rows / 64
    return _slowest(
        costs.stage / hidden, multiply, costs.fetch * fetched / 1024, costs.l2_read * from_l2 / 1024
    )


def _epilogue(
    problem: Problem, tile: Tile, costs: Costs, team_tokens: int, load: float
) -> tuple[float, float]:
    """The time to convert a tile's sums, and the time that memory needs to take them."""
    share = 0.5 if problem.gate else 1
    work = _GATE_WORK if problem.gate else 1
    convert = costs.convert * work * share * 64 * tile.blocks * team_tokens / 1024
    return convert, costs.write * load * share * tile.rows * min(tile.tokens, problem.tokens) / 1024


def _own_quantize(problem: Problem, tile: Tile, costs: Costs) -> float:
    share: RowShare | None = tile.own_share(problem)
    if share is None:
        return 0
    rows_at_once = tile.quantizing_threads // share.threads
    rounds = ceil_div(min(tile.tokens, problem.tokens), rows_at_once)
    # Counted as if 256 threads took part, since fewer leave the multiprocessor idle and are no quicker.
    return rounds * (costs.own_round + costs.own_input * 2 * share.vectors)


def _slowest(*times: float) -> float:
    """A soft maximum: limits that lie close together get in each other's way."""
    return float(sum(time**6 for time in times) ** (1 / 6))
