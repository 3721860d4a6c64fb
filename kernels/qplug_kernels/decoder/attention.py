"""Launches the kernels that fill a layer's cache and attend over it.

The projections are 16-bit [batch, tokens, heads * width]: contiguous, or slices of one such tensor.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qplug_kernels.decoder.rows import SOURCES, VECTOR, row_stride
from qplug_kernels.decoder.terms import Heads, LayerCache
from qplug_kernels.runtime import ELEMENT_TYPES, DeviceInfo, KernelSpec, device_info
from qplug_kernels.runtime.overlapped import launch_overlapped, one_block_each, with_addresses
from qplug_kernels.runtime.params import ceil_div, floats, integers, next_power_of_two, pointers, structure

# 16 must divide a head's features, and those of them that are rotated.
WIDTH_STEP, MAX_WIDTH = 16, 512
_STORE_PROMPT, _PROMPT_THREADS = SOURCES / "store_prompt.cu", 256
# These are those of attend.cu and splits.cuh.
TILE_KEYS, _MAX_QUERIES = 16, 8
_MAX_SPLITS = 32
_NO_WINDOW = 2**30

_Heads = structure(
    "Heads",
    pointers("query key value query_norm key_norm cosines sines keys values"),
    integers("query_stride key_stride value_stride"),
    floats("norm_epsilon norm_offset"),
    integers("query_heads kv_heads slots capacity"),
)
_PromptParams = structure("PromptParams", [("heads", _Heads)], pointers("prepared"), integers("tokens"))
_AttendParams = structure(
    "AttendParams",
    [("heads", _Heads)],
    pointers("slot padding sinks output partials arrivals"),
    floats("scale"),
    integers("window batch splits"),
)


class Step(NamedTuple):
    """How `attend.cu` divides a step: a block has `warps`, and takes `queries` heads."""

    warps: int
    queries: int

    @classmethod
    def fitting(cls, heads: Heads, batch: int, capacity: int, device: DeviceInfo) -> Step:
        group = heads.queries // heads.keys
        step = cls(8 if heads.width <= 128 else 4, min(group, _MAX_QUERIES))
        # A larger block would leave no room for the next kernel's, which would then land unevenly.
        if step.shared_bytes(heads) > device.half_shared_bytes:
            step = step._replace(warps=2)
        # While there are multiprocessors to spare, a block takes only what its threads finish in one round.
        blocks = batch * heads.keys * ceil_div(capacity, TILE_KEYS * step.warps)
        while not step.takes_one_round(heads) and step.queries > 1:
            if blocks * ceil_div(group, step.queries // 2) > device.multiprocessors:
                break
            step = step._replace(queries=step.queries // 2)
        return step

    def takes_one_round(self, heads: Heads) -> bool:
        """Whether a block finishes all its features at once, four to a thread."""
        return self.queries * heads.width <= 4 * 32 * self.warps

    def shared_bytes(self, heads: Heads) -> int:
        gates = self.queries * heads.width if heads.is_gated else VECTOR
        return 2 * ((self.warps * 2 * TILE_KEYS + self.queries + 2) * (heads.width + VECTOR) + gates)


def _macros(heads: Heads, rotated: int, dtype: torch.dtype) -> dict[str, str | int]:
    """Those of `heads.cuh`."""
    sizes = {"HEAD": heads.width, "ROTARY": rotated, "GATED": heads.is_gated}
    norms = {"HEAD_NORM": bool(heads.norms), "VALUE_NORM": heads.normalizes_values}
    return {"ELEMENT": ELEMENT_TYPES[dtype], **sizes, **norms}


def prompt_spec(heads: Heads, rotated: int, dtype: torch.dtype) -> KernelSpec:
    macros = _macros(heads, rotated, dtype) | {"BLOCK_THREADS": _PROMPT_THREADS}
    return KernelSpec(_STORE_PROMPT, "store_prompt", tuple(macros.items()))


def step_specs(heads: Heads, rotated: int, dtype: torch.dtype, step: Step) -> list[KernelSpec]:
    """Give the kernel that attends, and then the one that joins its splits, if it does not do that itself."""
    own = {"WARPS": step.warps, "QUERIES": step.queries, "GROUP": heads.queries // heads.keys}
    # Each round over the splits waits for L2 several times, so a second one costs more than a launch.
    is_joined_later = not step.takes_one_round(heads)
    flags = {"SINKS": heads.sinks is not None, "JOINED_LATER": is_joined_later}
    macros = tuple((_macros(heads, rotated, dtype) | own | flags).items())
    names = ("attend", "join_splits") if is_joined_later else ("attend",)
    return [KernelSpec(SOURCES / f"{name}.cu", name, macros) for name in names]


def store_prompt(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> list[Tensor]:
    """Fill the cache from slot 0 on, and give the prepared Q, K and V as [batch, heads, tokens, width]."""
    (batch, tokens, _), counts = query.shape, [heads.queries, heads.keys, heads.keys]
    prepared = query.new_empty(batch, tokens, sum(counts), heads.width)
    lanes = min(32, max(4, next_power_of_two(heads.width // VECTOR))) * sum(counts)
    launch_overlapped(
        prompt_spec(heads, cache.cosines.shape[-1], query.dtype),
        query.device,
        _PromptParams,
        (batch * tokens, ceil_div(lanes, _PROMPT_THREADS), 1),
        _PROMPT_THREADS,
        heads=_fields(query, key, value, heads, cache),
        prepared=prepared,
        tokens=tokens,
    )
    return list(prepared.transpose(1, 2).split_with_sizes(counts, 1))


def attend(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> Tensor:
    """Store one token of each sequence at `cache.slot`, and give its attention as [batch, 1, features]."""
    device, batch, group = device_info(query.device), len(query), heads.queries // heads.keys
    warps, queries = step = Step.fitting(heads, batch, cache.keys.shape[2], device)
    runs = heads.keys * ceil_div(group, queries)
    splits = max(1, min(device.multiprocessors // (batch * runs), _MAX_SPLITS))
    output = query.new_empty(batch, 1, heads.queries * heads.width)
    fields = {
        "heads": _fields(query, key, value, heads, cache),
        "slot": cache.slot,
        "padding": cache.padding,
        "sinks": heads.sinks,
        "output": output,
        # Freed on return, which is safe: the allocator reuses it only in this stream's order.
        "partials": query.new_empty((batch, runs, splits, queries, heads.width + 4), dtype=torch.float32),
        "arrivals": cache.arrivals,
        "scale": heads.scale * math.log2(math.e),
        "window": min(heads.window or _NO_WINDOW, _NO_WINDOW),
        "batch": batch,
        "splits": splits,
    }

    def launch(spec: KernelSpec, blocks: int, threads: int, shared_bytes: int) -> None:
        blocks, shared_bytes = one_block_each(blocks, shared_bytes, device)
        launch_overlapped(spec, query.device, _AttendParams, blocks, threads, shared_bytes, **fields)

    attending, *joining = step_specs(heads, cache.cosines.shape[-1], query.dtype, step)
    launch(attending, batch * runs * splits, 32 * warps, step.shared_bytes(heads))
    if joining and splits > 1:
        launch(joining[0], batch * heads.queries, heads.width // 4, 0)
    return output


def _fields(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> Any:
    fields: dict[str, Any] = {name: getattr(cache, name) for name in ("cosines", "sines", "keys", "values")}
    for role, projection in {"query": query, "key": key, "value": value}.items():
        fields |= {role: projection, f"{role}_stride": row_stride(projection)}
    if heads.norms:
        first, second = heads.norms
        fields.update(query_norm=first.weight, key_norm=second.weight)
        fields.update(norm_epsilon=first.epsilon, norm_offset=first.offset)
    sizes = {"slots": cache.cosines.shape[1], "capacity": cache.keys.shape[2]}
    return _Heads(**with_addresses(fields), **sizes, query_heads=heads.queries, kv_heads=heads.keys)
