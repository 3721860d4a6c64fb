"""Sizes and launches `by_expert.cu`, which serves any number of tokens in groups that share an expert."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qplug_kernels.experts.projection import SOURCES, Projection, ProjectionField
from qplug_kernels.experts.routing import Groups
from qplug_kernels.runtime import DeviceInfo, KernelSpec, wgmma_function
from qplug_kernels.runtime.overlapped import launch_overlapped
from qplug_kernels.runtime.params import ceil_div, integers, next_power_of_two, pointers, structure
from qplug_kernels.weight_only.layout import BAND

_ROUND_PICKS = SOURCES / "round_picks.cu"
_MMA_SIZES, _WGMMA_SIZES = (8, 16, 32, 64), (8, 16, 32, 64, 96, 144, 160)

_Params = structure(
    "ByExpertParams",
    [("projection", ProjectionField)],
    pointers("groups order input token_scales output"),
    integers("input_bytes picks_a_row channel_tiles"),
)
_RoundParams = structure(
    "RoundParams",
    [("projection", ProjectionField)],
    pointers("experts input codes scales"),
    integers("picks_a_row"),
)


def group_size(picks: int, experts: int, has_wgmma: bool) -> int:
    """The size at which most experts fill their groups evenly, if the picks fall by chance."""
    sizes, mean = _WGMMA_SIZES if has_wgmma else _MMA_SIZES, picks / experts
    load = mean + 2 * math.sqrt(mean)
    return next(size for size in sizes if size >= load / math.ceil(load / sizes[-1]))


@dataclass(frozen=True)
class ExpertTile:
    """The fields are the macros of `by_expert.cu`."""

    tokens: int
    units: int
    splits: int
    depth: int
    stages: int
    resident: int
    wgmma: bool = False

    @classmethod
    def fitting(
        cls, projection: Projection, tokens: int, groups: int, has_wgmma: bool, device: DeviceInfo
    ) -> ExpertTile:
        """Choose for up to `groups` groups of `tokens`, as fitted to packed weights on an H200."""
        depth = 2 if projection.storage.slot_bytes < 128 * BAND else 1
        if has_wgmma and tokens >= 32:
            stages, resident = (3, 2) if tokens <= 64 else (4, 1)
            tile = cls(tokens, 8, 1, depth, stages, resident, wgmma=True)
        elif tokens > 8:
            tile = cls(tokens, 4, 1, depth, 3, 6 if tokens == 16 else 3)
        else:
            # Long rows are split, since large blocks would leave the last few to run alone.
            splits = 2 if projection.storage.slices > 16 else 1
            tile = cls(tokens, 4 // splits, splits, depth, 3, 8)
            # A stage less is worth it if no block must then wait for another's place.
            shallow, blocks = replace(tile, stages=2), groups * tile.channel_tiles(projection)
            if tile.places(projection, device) < blocks <= shallow.places(projection, device):
                tile = shallow
        while tile.shared_bytes(projection) > device.shared_bytes:
            tile = replace(tile, depth=1) if tile.depth > 1 else replace(tile, stages=tile.stages - 1)
        return tile

    def channel_tiles(self, projection: Projection) -> int:
        return ceil_div(projection.storage.channels, self.units * 2 // projection.sources * BAND)

    def places(self, projection: Projection, device: DeviceInfo) -> int:
        """How many blocks can run at once."""
        return device.multiprocessors * min(self.resident, device.blocks_of(self.shared_bytes(projection)))

    def shared_bytes(self, projection: Projection) -> int:
        slices, storage = self.splits * self.depth, projection.storage
        of_tokens, of_weights = (
            min(each, ceil_div(storage.slices, slices)) for each in (self.stages, self.stages - self.wgmma)
        )
        return (
            slices * (of_tokens * self.tokens * 128 + of_weights * self.units * 2 * storage.slot_bytes)
            + 8 * self.tokens
        )

    def spec(self, projection: Projection, is_early: bool) -> KernelSpec:
        return _spec(self, projection.macros, is_early)

    def run(
        self, projection: Projection, x: Tensor, experts: Tensor, groups: Groups, is_early: bool
    ) -> Tensor:
        """Map a row for each token or for each pick, [rows, K], to [picks, N].

        `is_early` promises that another kernel has run since the groups were sorted.
        """
        output, scales = x.new_empty(experts.numel(), projection.outputs), None
        if projection.storage.rounds_inputs:
            (x, scales), is_early = _round_picks(projection, x, experts), True
        tiles = self.channel_tiles(projection)
        launch_overlapped(
            self.spec(projection, is_early),
            x.device,
            _Params,
            tiles * len(groups.groups),
            32 * self.units * self.splits,
            self.shared_bytes(projection),
            projection=projection.field,
            groups=groups.groups,
            order=groups.order,
            input=x,
            token_scales=scales,
            output=output,
            input_bytes=x.shape[1] * x.itemsize,
            picks_a_row=len(output) // len(x),
            channel_tiles=tiles,
        )
        return output


@functools.cache
def _spec(tile: ExpertTile, macros: tuple[tuple[str, str | int], ...], is_early: bool) -> KernelSpec:
    own = [(name.upper(), size) for name, size in vars(tile).items()]
    operand: Any = "f16" if ("ELEMENT", "Half") in macros else "bf16"
    multiply = wgmma_function("multiply", tile.tokens, operand, a_in_registers=True) if tile.wgmma else ""
    return KernelSpec(SOURCES / "by_expert.cu", "by_expert", (*macros, *own, ("EARLY", is_early)), multiply)


def round_spec(projection: Projection) -> tuple[KernelSpec, int]:
    """The kernel that rounds the inputs of INT8 experts, and its threads."""
    vectors = projection.storage.row_bytes // 8
    threads = min(256, max(32, next_power_of_two(vectors // 2)))
    own = ("BLOCK_THREADS", threads), ("ROW_VECTORS", ceil_div(vectors, threads))
    return KernelSpec(_ROUND_PICKS, "round_picks", (*projection.macros, *own)), threads


def _round_picks(projection: Projection, x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    picks, (spec, threads) = experts.numel(), round_spec(projection)
    codes = x.new_empty((picks, projection.storage.row_bytes), dtype=torch.int8)
    scales = x.new_empty(picks, dtype=torch.float32)
    fields = {
        "experts": experts,
        "input": x,
        "codes": codes,
        "scales": scales,
        "picks_a_row": picks // len(x),
    }
    launch_overlapped(spec, x.device, _RoundParams, picks, threads, projection=projection.field, **fields)
    return codes, scales
