"""Launches the kernels that fill a layer's cache and attend over it.

The projections are 16-bit [batch, tokens, heads * width]: contiguous, or slices of one such tensor.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qplug_kernels.decoder.rows import SOURCES, VECTOR, row_stride
from qplug_kernels.decoder.terms import Heads, LayerCache
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, Launch, PlanCache, device_info, load_kernel
from qplug_kernels.runtime.params import ceil_div, floats, integers, next_power_of_two, pointers, structure

# 16 must divide a head's features, and those of them that are rotated.
WIDTH_STEP, MAX_WIDTH = 16, 256
_PROMPT_THREADS = 256
# These are attend.cu's.
_TILE_KEYS, _MAX_QUERIES = 16, 8
_MAX_SPLITS = 32
_NO_WINDOW = 2**30

_Heads = structure(
    "Heads",
    pointers("query key value query_norm key_norm cosines sines keys values"),
    integers("query_stride key_stride value_stride"),
    floats("norm_epsilon norm_offset"),
    integers("query_heads kv_heads capacity"),
)
_PromptParams = structure("PromptParams", [("heads", _Heads)], integers("tokens"))
_AttendParams = structure(
    "AttendParams",
    [("heads", _Heads)],
    pointers("slot padding output partials arrivals"),
    floats("scale"),
    integers("window batch splits"),
)
_launches: PlanCache[Launch] = PlanCache()


def _warps(heads: Heads) -> int:
    """As many as keep a block's tiles within what any card allows."""
    return 8 if heads.width <= 128 else 4


def specs(heads: Heads, rotated: int, dtype: torch.dtype) -> tuple[KernelSpec, KernelSpec]:
    """For a prompt, and for a step."""
    shared = {
        "ELEMENT": ELEMENT_TYPES[dtype],
        "HEAD": heads.width,
        "ROTARY": rotated,
        "HEAD_NORM": bool(heads.norms),
    }
    prompt = shared | {"BLOCK_THREADS": _PROMPT_THREADS}
    step = shared | {"WARPS": _warps(heads), "GROUP": heads.queries // heads.keys}
    return (
        KernelSpec(SOURCES / "store_prompt.cu", "store_prompt", tuple(prompt.items())),  # type: ignore[arg-type]
        KernelSpec(SOURCES / "attend.cu", "attend", tuple(step.items())),  # type: ignore[arg-type]
    )


def store_prompt(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> Tensor:
    """Fills the first slots, and gives the queries as [batch, tokens, heads, width] in `query`'s memory."""
    batch, tokens, _ = query.shape
    spec, _ = specs(heads, cache.cosines.shape[-1], query.dtype)
    lanes = max(4, next_power_of_two(heads.width // VECTOR)) * (heads.queries + 2 * heads.keys)
    grid = (batch * tokens, ceil_div(lanes, _PROMPT_THREADS), 1)
    launch = _launch(spec, query.device, _PromptParams, grid, _PROMPT_THREADS)
    _describe(launch.params.heads, query, key, value, heads, cache)
    launch.params.tokens = tokens
    launch()
    return query.view(batch, tokens, heads.queries, heads.width)


def attend(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> Tensor:
    """Stores one token of each sequence at `cache.slot`, and gives its attention as [batch, 1, features]."""
    batch, warps, group = len(query), _warps(heads), heads.queries // heads.keys
    queries = min(group, _MAX_QUERIES)
    runs = heads.keys * ceil_div(group, queries)
    multiprocessors = device_info(query.device).multiprocessors
    splits = max(1, min(multiprocessors // (batch * runs), _MAX_SPLITS))
    blocks = max(batch * runs * splits, multiprocessors)
    shared_bytes = (warps * 2 * _TILE_KEYS + queries + 2) * (heads.width + VECTOR) * 2
    _, spec = specs(heads, cache.cosines.shape[-1], query.dtype)
    launch = _launch(spec, query.device, _AttendParams, blocks, 32 * warps, shared_bytes)

    output, params = query.new_empty(query.shape), launch.params
    # Freed on return, which is safe: the allocator reuses it only in this stream's order.
    partials = query.new_empty((batch, runs, splits, queries, heads.width + 4), dtype=torch.float32)
    _describe(params.heads, query, key, value, heads, cache)
    params.batch, params.splits = batch, splits
    params.slot, params.padding = cache.slot.data_ptr(), cache.padding.data_ptr()
    params.output, params.partials, params.arrivals = (
        each.data_ptr() for each in (output, partials, cache.arrivals)
    )
    params.scale, params.window = heads.scale * math.log2(math.e), min(heads.window or _NO_WINDOW, _NO_WINDOW)
    launch()
    return output


def _launch(
    spec: KernelSpec, device: torch.device, params: Any, grid: Any, block: int, shared_bytes: int = 0
) -> Launch:
    key = (spec, device, grid, block, shared_bytes)
    return _launches.plans.get(key) or _launches.add(
        key, Launch(load_kernel(spec, device, shares=True), params, grid, block, shared_bytes, overlap=True)
    )


def _describe(field: Any, query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> None:
    field.query, field.key, field.value = query.data_ptr(), key.data_ptr(), value.data_ptr()
    field.query_stride, field.key_stride, field.value_stride = map(row_stride, (query, key, value))
    field.cosines, field.sines = cache.cosines.data_ptr(), cache.sines.data_ptr()
    field.keys, field.values = cache.keys.data_ptr(), cache.values.data_ptr()
    field.query_heads, field.kv_heads, field.capacity = heads.queries, heads.keys, cache.keys.shape[2]
    if heads.norms:
        field.query_norm, field.key_norm = (norm.weight.data_ptr() for norm in heads.norms)
        field.norm_epsilon, field.norm_offset = heads.norms[0].epsilon, heads.norms[0].offset
