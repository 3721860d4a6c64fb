"""Runs 8-bit attention on Hopper, in three launches: the centers, the codes, and the attention itself."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qplug_kernels.attention.reference import TILE, empty_output
from qplug_kernels.runtime import (
    ELEMENT_TYPES,
    KernelSpec,
    Launch,
    PlanCache,
    TensorMap,
    TensorMapField,
    load_kernel,
    wgmma_function,
)
from qplug_kernels.runtime.params import ceil_div, floats, integers, pointers, structure

_SOURCES = Path(__file__).with_name("cuda")
_VECTOR = 8
_Source = structure(
    "Source",
    pointers("data"),
    [(name, ctypes.c_int64) for name in ("sample_stride", "head_stride", "token_stride")],
    integers("heads tokens"),
)
_Rounded = structure("Rounded", pointers("queries keys values query_scales tile_scales centers"))
_RoundParams = structure(
    "RoundParams",
    [("sources", _Source * 3), ("rounded", _Rounded)],
    integers("batch"),
    floats("query_factor"),
)
_AttendParams = structure(
    "AttendParams",
    [(name, TensorMapField) for name in ("queries", "keys", "values")],
    [("rounded", _Rounded)],
    pointers("output"),
    integers("batch heads sharing query_count key_count"),
)


@dataclass(frozen=True)
class Block:
    """A block has 2 or 3 `teams` of 64 queries each, and a ring of `stages` tiles of keys and values."""

    teams: int = 3
    stages: int = 4

    @property
    def queries(self) -> int:
        return 64 * self.teams

    def shared_bytes(self, width: int) -> int:
        return 2 * width * (self.stages * TILE + self.queries) + 16 * (self.stages + 2)

    def spec(self, width: int, dtype: torch.dtype) -> KernelSpec:
        products = "".join(
            wgmma_function(f"{verb}_scores", TILE, "s8", overwrites=first)
            + wgmma_function(
                f"{verb}_sums", width, "s8", a_in_registers=True, a_operand="u8", overwrites=first
            )
            for verb, first in (("start", True), ("add_to", False))
        )
        sizes = {"HEAD_WIDTH": width, "TEAMS": self.teams, "STAGES": self.stages}
        return KernelSpec.of(
            _SOURCES / "attend.cu", "attend_int8", products, ELEMENT=ELEMENT_TYPES[dtype], **sizes
        )


def rounding_spec(entry: str, width: int, dtype: torch.dtype) -> KernelSpec:
    return KernelSpec.of(_SOURCES / "round.cu", entry, ELEMENT=ELEMENT_TYPES[dtype], HEAD_WIDTH=width)


_DEFAULT_BLOCK = Block()
_cache: PlanCache[_Plan] = PlanCache()


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, block: Block = _DEFAULT_BLOCK) -> Tensor:
    """Compute what `reference.attend` does, for FP16 or BF16 tensors with heads of 64 or 128."""
    call = (query.shape, key.shape, query.dtype, query.device, block)
    plan = _cache.plans.get(call) or _cache.add(call, _Plan(query, key, block))
    return plan.run([_in_vectors(each) for each in (query, key, value)], scale)


def _in_vectors(tensor: Tensor) -> Tensor:
    """Give the tensor, or a copy of it, so that a kernel can read 8 channels at a time."""
    *strides, last = tensor.stride()
    if last == 1 and tensor.data_ptr() % 16 == 0 and not any(stride % _VECTOR for stride in strides):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Plan:
    def __init__(self, query: Tensor, key: Tensor, block: Block) -> None:
        (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
        query_rows, tiles = batch * heads * queries, batch * key_heads * ceil_div(keys, TILE)
        # In the order of `Rounded`'s fields.
        sizes = (query_rows * width, *[tiles * TILE * width] * 2, query_rows * 4, tiles * 8)
        self._bytes = (*sizes, batch * key_heads * 3 * width * 4)

        def rounding(entry: str, grid: tuple[int, int, int]) -> Launch:
            kernel = load_kernel(rounding_spec(entry, width, query.dtype), query.device)
            launch = Launch(kernel, _RoundParams, grid, block=2 * width, overlap=True)
            launch.params.batch = batch
            return launch

        self._roundings = (
            rounding("find_centers", (batch * key_heads, 1, 1)),
            rounding("round_tiles", (batch * heads, ceil_div(max(queries, keys), TILE), 3)),
        )
        kernel = load_kernel(block.spec(width, query.dtype), query.device)
        self._attention = launch = Launch(
            kernel,
            _AttendParams,
            grid=min(batch * heads * ceil_div(queries, block.queries), kernel.device.multiprocessors),
            block=128 * (block.teams + 1),
            shared_bytes=block.shared_bytes(width),
            overlap=True,
        )
        params = launch.params
        params.batch, params.heads, params.sharing = batch, heads, heads // key_heads
        params.query_count, params.key_count = queries, keys

        def rows_of(field: str, row_bytes: int, rows: int, box_rows: int) -> TensorMap:
            box = (row_bytes, box_rows)
            return TensorMap(launch, field, 1, (row_bytes, rows), (row_bytes,), box, swizzle=row_bytes)

        self._maps = (
            rows_of("queries", width, query_rows, block.queries),
            rows_of("keys", width, tiles * TILE, TILE),
            rows_of("values", TILE, tiles * width, width),
        )

    def run(self, sources: list[Tensor], scale: float) -> Tensor:
        output = empty_output(sources[0])
        buffers = [output.new_empty(size, dtype=torch.uint8) for size in self._bytes]
        addresses = [buffer.data_ptr() for buffer in buffers]
        rounded = _Rounded(*addresses)
        described = tuple(_Source(each.data_ptr(), *each.stride()[:3], *each.shape[1:3]) for each in sources)
        for launch in self._roundings:
            params = launch.params
            params.sources, params.rounded, params.query_factor = described, rounded, scale / math.log(2)
            launch()
        for tensor_map, address in zip(self._maps, addresses, strict=False):
            tensor_map.point_at(address)
        self._attention.params.rounded, self._attention.params.output = rounded, output.data_ptr()
        self._attention()
        return output
