"""The shapes of tile that each kernel is compiled for, and how each is launched."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from qplug_kernels.bsr.schedule import ScheduleParams
from qplug_kernels.bsr.weight import BsrWeight
from qplug_kernels.runtime import (
    ELEMENT_TYPES,
    KernelSpec,
    Launch,
    TensorMap,
    TensorMapField,
    load_kernel,
    wgmma_function,
)

ELEMENT_BYTES = 2
_SOURCES = Path(__file__).with_name("cuda")
_ENTRY = "bsr_linear"

# Starts a prepared kernel on the addresses of its input and its output.
Start = Callable[[int, int], None]


@dataclass(frozen=True)
class Problem:
    """[tokens, in_features] -> [tokens, out_features]. Both widths are the weight's, rounded up to 16 bytes."""

    weight: BsrWeight
    schedule: ScheduleParams
    tokens: int
    in_features: int
    out_features: int


class _Sm90Params(ctypes.Structure):
    _fields_ = (
        *((name, TensorMapField) for name in ("input", "values", "output")),
        ("schedule", ScheduleParams),
    )


class _Sm80Params(ctypes.Structure):
    _fields_ = (
        ("schedule", ScheduleParams),
        *((name, ctypes.c_void_p) for name in ("input", "values", "output")),
        *((name, ctypes.c_int) for name in ("tokens", "in_features", "out_features")),
    )


@dataclass(frozen=True)
class Sm90Tile:
    """`tokens` by `rows` block rows, with rings of `stages` activation tiles and of `slots` blocks."""

    name: ClassVar[str] = "sm90"
    block: int
    tokens: int
    rows: int
    warpgroups: int
    stages: int
    slots: int
    lag: int = 1

    @property
    def depth(self) -> int:
        return min(self.block, 64)

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`: the rings, 4 KB for each warp's output, barriers and masks."""
        rings = (self.stages * self.tokens + self.slots * self.block) * self.depth * ELEMENT_BYTES
        return rings + 4 * self.warpgroups * 4096 + 20 * self.stages

    def spec(self, dtype: torch.dtype) -> KernelSpec:
        return KernelSpec.of(
            _SOURCES / "sm90_linear.cu",
            _ENTRY,
            wgmma_function("multiply", self.block, "f16" if dtype == torch.float16 else "bf16"),
            ELEMENT=ELEMENT_TYPES[dtype],
            BLOCK=self.block,
            TOKENS=self.tokens,
            ROWS=self.rows,
            WARPGROUPS=self.warpgroups,
            STAGE_COUNT=self.stages,
            SLOTS=self.slots,
            LAG=self.lag,
        )

    def prepare(self, problem: Problem) -> Start:
        values, schedule = problem.weight.values, problem.schedule
        kernel = load_kernel(self.spec(values.dtype), values.device)
        grid = min(schedule.groups * schedule.panels, kernel.device.multiprocessors)
        launch = Launch(
            kernel, _Sm90Params, grid, 128 * (self.warpgroups + 1), self.shared_bytes, overlap=True
        )
        launch.params.schedule = schedule

        def describe(field: str, height: int, width: int, box_height: int) -> TensorMap:
            shape, strides, box = (width, height), (width * ELEMENT_BYTES,), (self.depth, box_height)
            return TensorMap(launch, field, ELEMENT_BYTES, shape, strides, box, self.depth * ELEMENT_BYTES)

        # An all-zero weight has no values to describe, and the kernel reads none.
        if len(values):
            describe("values", len(values) * self.block, self.block, self.block).point_at(values.data_ptr())
        point_input = describe("input", problem.tokens, problem.in_features, self.tokens).point_at
        point_output = describe("output", problem.tokens, problem.out_features, 16).point_at

        def start(input: int, output: int) -> None:
            point_input(input)
            point_output(output)
            launch()

        return start


@dataclass(frozen=True)
class Sm80Tile:
    """`tokens` by `rows` block rows, in `stages` stages of `depth` input features."""

    name: ClassVar[str] = "sm80"
    block: int
    tokens: int
    rows: int
    warps: int
    stages: int
    depth: int

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.tokens + self.rows * self.block) * self.depth * ELEMENT_BYTES

    def spec(self, dtype: torch.dtype) -> KernelSpec:
        return KernelSpec.of(
            _SOURCES / "sm80_linear.cu",
            _ENTRY,
            ELEMENT=ELEMENT_TYPES[dtype],
            BLOCK=self.block,
            TOKENS=self.tokens,
            ROWS=self.rows,
            WARPS=self.warps,
            STAGES=self.stages,
            DEPTH=self.depth,
        )

    def prepare(self, problem: Problem) -> Start:
        values, schedule = problem.weight.values, problem.schedule
        kernel = load_kernel(self.spec(values.dtype), values.device)
        launch = Launch(
            kernel, _Sm80Params, schedule.groups * schedule.panels, 32 * self.warps, self.shared_bytes
        )
        params = launch.params
        params.schedule, params.values, params.tokens = schedule, values.data_ptr(), problem.tokens
        params.in_features, params.out_features = problem.in_features, problem.out_features

        def start(input: int, output: int) -> None:
            params.input, params.output = input, output
            launch()

        return start


Tile = Sm90Tile | Sm80Tile

TILES: dict[str, dict[int, tuple[Tile, ...]]] = {
    "sm90": {
        16: (Sm90Tile(16, 256, 8, 2, 20, 68), Sm90Tile(16, 64, 2, 1, 32, 64)),
        32: (Sm90Tile(32, 192, 8, 3, 10, 29), Sm90Tile(32, 64, 1, 1, 32, 32)),
        64: (Sm90Tile(64, 192, 4, 3, 4, 10), Sm90Tile(64, 64, 1, 1, 13, 13)),
        128: (Sm90Tile(128, 128, 2, 2, 6, 6), Sm90Tile(128, 64, 1, 1, 8, 8)),
    },
    "sm80": {
        block: (Sm80Tile(block, 128, 128 // block, 4, 4, min(block, 32)),) for block in (16, 32, 64, 128)
    },
}
