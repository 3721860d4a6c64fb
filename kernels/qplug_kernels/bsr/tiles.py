"""The shapes of tile that each kernel is compiled for, and how each is launched."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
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

# Starts a prepared kernel on the addresses of its input and its output.
Start = Callable[[int, int], None]


@dataclass(frozen=True)
class Problem:
    """[tokens, in_features] -> [tokens, out_features]: the weight's widths, rounded up to 16 bytes."""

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
class Tile(ABC):
    """`tokens` by `rows` block rows of the output, computed through a pipeline of `stages` stages."""

    family: ClassVar[str]
    block: int
    tokens: int
    rows: int
    stages: int

    @property
    def depth(self) -> int:
        """The input features in one stage."""
        return min(self.block, 64)

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def spec(self, dtype: torch.dtype) -> KernelSpec: ...

    @abstractmethod
    def prepare(self, problem: Problem) -> Start: ...

    def _spec(self, dtype: torch.dtype, generated: str = "", **macros: int) -> KernelSpec:
        source = Path(__file__).with_name("cuda") / f"{self.family}_linear.cu"
        macros |= {"BLOCK": self.block, "TOKENS": self.tokens, "ROWS": self.rows, "STAGES": self.stages}
        return KernelSpec.of(source, "bsr_linear", generated, ELEMENT=ELEMENT_TYPES[dtype], **macros)


@dataclass(frozen=True)
class Sm90Tile(Tile):
    """The blocks of all stages share a ring of `slots` blocks."""

    family = "sm90"
    slots: int

    @property
    def warpgroups(self) -> int:
        return min(self.tokens // 64, 2)

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`: the rings, 4 KB for each warp's output, barriers and masks."""
        rings = (self.stages * self.tokens + self.slots * self.block) * self.depth * ELEMENT_BYTES
        return rings + 4 * self.warpgroups * 4096 + 20 * self.stages

    def spec(self, dtype: torch.dtype) -> KernelSpec:
        multiply = wgmma_function("multiply", self.block, "f16" if dtype == torch.float16 else "bf16")
        return self._spec(dtype, multiply, WARPGROUPS=self.warpgroups, SLOTS=self.slots)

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


class Sm80Tile(Tile):
    family = "sm80"
    warps = 4

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.tokens + self.rows * self.block) * self.depth * ELEMENT_BYTES

    def spec(self, dtype: torch.dtype) -> KernelSpec:
        return self._spec(dtype, WARPS=self.warps)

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


# By kernel and block size. Large tiles fetch least, and small ones fill the GPU with fewer tokens.
TILES: dict[str, dict[int, tuple[Tile, ...]]] = {
    "sm90": {
        16: (
            Sm90Tile(16, tokens=256, rows=12, stages=19, slots=84),
            Sm90Tile(16, tokens=128, rows=4, stages=32, slots=64),
            Sm90Tile(16, tokens=64, rows=2, stages=32, slots=64),
        ),
        32: (
            Sm90Tile(32, tokens=256, rows=6, stages=9, slots=25),
            Sm90Tile(32, tokens=256, rows=4, stages=9, slots=25),
            Sm90Tile(32, tokens=128, rows=4, stages=17, slots=29),
            Sm90Tile(32, tokens=64, rows=1, stages=24, slots=24),
        ),
        64: (
            Sm90Tile(64, tokens=256, rows=3, stages=4, slots=8),
            Sm90Tile(64, tokens=128, rows=4, stages=6, slots=12),
            Sm90Tile(64, tokens=128, rows=2, stages=7, slots=10),
            Sm90Tile(64, tokens=64, rows=1, stages=12, slots=12),
        ),
        128: (
            Sm90Tile(128, tokens=128, rows=2, stages=6, slots=6),
            Sm90Tile(128, tokens=64, rows=1, stages=8, slots=8),
        ),
    },
    "sm80": {
        16: (
            Sm80Tile(16, tokens=128, rows=8, stages=4),
            Sm80Tile(16, tokens=64, rows=2, stages=6),
        ),
        32: (
            Sm80Tile(32, tokens=128, rows=4, stages=4),
            Sm80Tile(32, tokens=64, rows=1, stages=6),
        ),
        64: (
            Sm80Tile(64, tokens=128, rows=2, stages=3),
            Sm80Tile(64, tokens=64, rows=1, stages=4),
        ),
        128: (
            Sm80Tile(128, tokens=128, rows=1, stages=3),
            Sm80Tile(128, tokens=64, rows=1, stages=4),
        ),
    },
}
