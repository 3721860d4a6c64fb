"""Runs the tensor-core kernels on one weight, with the tile that suits each number of tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.bsr import cost
from qplug_kernels.bsr.schedule import ScheduleParams, make_schedule
from qplug_kernels.bsr.tiles import TILES, Problem, Tile
from qplug_kernels.bsr.weight import BsrWeight
from qplug_kernels.runtime import device_info

KERNEL_DTYPES = (torch.float16, torch.bfloat16)
# The kernels move 16 bytes at a time, so each row of the input and the output must start on such a boundary.
_WIDTH_MULTIPLE = 8
# The weights of one band. They stay in L2 beside the activations and the output that stream through it.
_BAND_BYTES = 16 << 20


class Launcher:
    """The schedules of one weight on a CUDA device, for the kernel `family`: "sm90" or "sm80"."""

    def __init__(self, weight: BsrWeight, bias: Tensor | None, family: str) -> None:
        device = weight.values.device
        self.family = family
        self._shape = weight.shape
        self._multiprocessors = device_info(device).multiprocessors
        self._tiles = TILES[family][weight.block]
        schedules = {rows: make_schedule(weight, rows) for rows in {tile.rows for tile in self._tiles}}
        self._work = {rows: cost.Work.of(schedule) for rows, schedule in schedules.items()}
        self._tables = {
            rows: schedule.upload(bias, weight.block, device) for rows, schedule in schedules.items()
        }
        self.table_bytes = sum(table.nbytes for tables in self._tables.values() for table in tables.values())

    def loses_to_dense(self, tokens: int) -> bool:
        sparse_us = min(self._estimate(tile, tokens) for tile in self._tiles)
        return cost.dense_beats_kernel(sparse_us, self._shape, tokens, self._multiprocessors)

    def prepare(
        self, weight: BsrWeight, shape: Sequence[int], tile: Tile | None = None
    ) -> Callable[[Tensor], Tensor]:
        """A function from a contiguous, 16-byte aligned input of this shape, [..., K], to [..., N].

        `weight` is this launcher's with values in the input's dtype. It and the launcher must outlive the
        function, which serves one thread. `tile` is one of `TILES`, and by default the fastest by estimate.
        """
        tokens = math.prod(shape[:-1])
        tile = tile or min(self._tiles, key=lambda tile: self._estimate(tile, tokens))
        tables = self._tables[tile.rows]
        groups = len(tables["rows"])
        bands = max(math.ceil(weight.values.nbytes / _BAND_BYTES), 1)
        schedule = ScheduleParams(
            **{name: table.data_ptr() for name, table in tables.items()},
            groups=groups,
            band=math.ceil(groups / bands),
            panels=math.ceil(tokens / tile.tokens),
        )
        out_features, in_features = self._shape
        out_width, in_width = (width + -width % _WIDTH_MULTIPLE for width in self._shape)
        start = tile.prepare(Problem(weight, schedule, tokens, in_width, out_width))
        output_shape = (*shape[:-1], out_width)

        def run(input: Tensor) -> Tensor:
            output = input.new_empty(output_shape)
            start(input.data_ptr(), output.data_ptr())
            return output

        def run_padded(input: Tensor) -> Tensor:
            if in_width != in_features:
                input = functional.pad(input, (0, in_width - in_features))
            return run(input)[..., :out_features].contiguous()

        return run if (out_width, in_width) == self._shape else run_padded

    def _estimate(self, tile: Tile, tokens: int) -> float:
        return cost.kernel_us(tile, self._work[tile.rows], tokens, self._multiprocessors)
