"""Runs 8-bit attention on Hopper, after the passes that round its inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from qplug_kernels.attention.reference import TILE
from qplug_kernels.attention.rounding import SOURCES, Operands, Rounded, Sources, rounding_passes, stored_rows
from qplug_kernels.formulas.formula import VECTOR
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
from qplug_kernels.runtime.params import ceil_div, integers, pointers, structure

# These mirror the CUDA sources'.
_STAGES, _BLOCK_QUERIES, _CONSUMER_THREADS, _MAX_BLOCKS = 4, 192, 384, 256
_AttendParams = structure(
    "AttendParams",
    [(name, TensorMapField) for name in ("queries", "keys", "values")],
    [("rounded", Rounded)],
    pointers("output unfinished"),
    integers("batch heads sharing query_count key_count"),
)
_cache: PlanCache[_Plan] = PlanCache()


def attention_spec(width: int, dtype: torch.dtype) -> KernelSpec:
    products = "".join(
        wgmma_function(f"{verb}_scores", TILE, "s8", overwrites=first)
        + wgmma_function(f"{verb}_sums", width, "u8", a_in_registers=True, overwrites=first)
        for verb, first in (("start", True), ("add_to", False))
    )
    return KernelSpec.of(
        SOURCES / "attend.cu", "attend_int8", products, ELEMENT=ELEMENT_TYPES[dtype], HEAD_WIDTH=width
    )


def shared_bytes(width: int) -> int:
    return 2 * width * (_STAGES * TILE + _BLOCK_QUERIES) + 16 * (_STAGES + 2)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Compute what `reference.attend` does, for FP16 or BF16 tensors with heads of 64 or 128."""
    tensors = [_in_vectors(each) for each in (query, key, value)]
    call = (query.shape, key.shape, query.dtype, query.device, *map(Tensor.stride, tensors))
    plan = _cache.plans.get(call) or _cache.add(
        call, _Plan([[stored_rows(each)] for each in tensors], query.dtype, query.device)
    )
    return plan.run([[[each]] for each in tensors], scale)


class AttentionKernel:
    """Attends over what three formulas give, which are never stored as floats. The result is [B, H, L, D]."""

    def __init__(self, sources: Sources, dtype: torch.dtype) -> None:
        self._sources, self._dtype = sources, dtype
        self._cache: PlanCache[_Plan] = PlanCache()

    def __call__(self, operands: Operands, scale: float) -> Tensor:
        device = operands[0][0][0].device
        plan = self._cache.plans.get(device) or self._cache.add(
            device, _Plan(self._sources, self._dtype, device)
        )
        return plan.run(operands, scale)


def _in_vectors(tensor: Tensor) -> Tensor:
    """Give the tensor, or a copy of it, so that a kernel can read 8 channels at a time."""
    *strides, last = tensor.stride()
    if last == 1 and tensor.data_ptr() % 16 == 0 and not any(stride % VECTOR for stride in strides):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Plan:
    def __init__(self, sources: Sources, dtype: torch.dtype, device: torch.device) -> None:
        query, key, _ = (stretches[0] for stretches in sources)
        batch, queries, keys = query.outer, query.all_tokens, key.all_tokens
        heads, key_heads = (rows.formula.segments[0].heads for rows in (query, key))
        width = query.formula.segments[0].head_width
        self._shape, self._dtype = (batch, queries, heads, width), dtype
        query_rows, tiles = batch * heads * queries, batch * key_heads * ceil_div(keys, TILE)
        # In the order of `Rounded`'s fields.
        sizes = (query_rows * width, *[tiles * TILE * width] * 2, query_rows * 4, tiles * 8)
        self._bytes = (*sizes, batch * key_heads * 3 * width * 4, _MAX_BLOCKS * 4)

        self._roundings = rounding_passes(sources, device)
        kernel = load_kernel(attention_spec(width, dtype), device)
        blocks = min(batch * heads * ceil_div(queries, _BLOCK_QUERIES), kernel.device.multiprocessors)
        # Each consumer's `Totals`.
        self._unfinished_floats = blocks * _CONSUMER_THREADS * (width // 2 + 6)
        self._attention = launch = Launch(
            kernel,
            _AttendParams,
            grid=blocks,
            block=_CONSUMER_THREADS + 128,
            shared_bytes=shared_bytes(width),
            overlap=True,
        )
        params = launch.params
        params.batch, params.heads, params.sharing = batch, heads, heads // key_heads
        params.query_count, params.key_count = queries, keys

        def rows_of(field: str, row_bytes: int, rows: int, box_rows: int) -> TensorMap:
            box = (row_bytes, box_rows)
            return TensorMap(launch, field, 1, (row_bytes, rows), (row_bytes,), box, swizzle=row_bytes)

        self._maps = (
            rows_of("queries", width, query_rows, _BLOCK_QUERIES),
            rows_of("keys", width, tiles * TILE, TILE),
            rows_of("values", TILE, tiles * width, width),
        )

    def run(self, operands: Operands, scale: float) -> Tensor:
        output = operands[0][0][0].new_empty(self._shape, dtype=self._dtype).transpose(1, 2)
        buffers = [output.new_empty(size, dtype=torch.uint8) for size in self._bytes]
        addresses = [buffer.data_ptr() for buffer in buffers]
        rounded = Rounded(*addresses)
        for rounding in self._roundings:
            rounding(operands, rounded, scale)
        for tensor_map, address in zip(self._maps, addresses, strict=False):
            tensor_map.point_at(address)
        unfinished = output.new_empty(self._unfinished_floats, dtype=torch.float32)
        params = self._attention.params
        params.rounded, params.output, params.unfinished = rounded, output.data_ptr(), unfinished.data_ptr()
        self._attention()
        return output
