"""Launches the small kernels around the products: choosing, sorting and adding up each token's picks."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qplug_kernels.experts.projection import SOURCES
from qplug_kernels.experts.terms import GivenPicks, Picks, ScoredPicks
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec
from qplug_kernels.runtime.overlapped import launch_overlapped
from qplug_kernels.runtime.params import address_of, ceil_div, floats, integers, pointers, structure

# A lane holds a pick, and a thread of `sort.cu` an expert.
MAX_PICKS, MAX_EXPERTS = 32, 1024
SORT = KernelSpec.of(SOURCES / "sort.cu", "sort", BLOCK_THREADS=MAX_EXPERTS)
_CHOOSING_WARPS, _COMBINING_THREADS = 4, 128

PicksField = structure(
    "Picks",
    pointers("experts weights logits shared_logits expert_scales"),
    floats("logit_scale gain"),
    integers("normalizes"),
)
_ChooseParams = structure("ChooseParams", [("picks", PicksField)], integers("tokens"))
_SortParams = structure(
    "SortParams", pointers("experts order groups"), integers("picks expert_count group_size max_groups")
)
_CombineParams = structure(
    "CombineParams", pointers("experts weights picked addend output"), integers("features expert_count")
)


class Groups(NamedTuple):
    """Picks by their experts, as `sort.cu` describes them: `order` is int32 [picks], and `groups` [n, 4]."""

    order: Tensor
    groups: Tensor
    size: int


def pick_macros(picks: Picks) -> tuple[tuple[str, int], ...]:
    """Those of `picks.cuh`."""
    logits, shared = (
        (picks.logits.shape[1], picks.shared_logits) if isinstance(picks, ScoredPicks) else (0, None)
    )
    return ("PICKS", picks.per_token), ("LOGITS", logits), ("SHARED", shared is not None)


def picks_field(picks: Picks, chosen: GivenPicks | None = None) -> Any:
    """Describe the picks to a kernel. Scored ones may have a place to write what is `chosen`."""
    if isinstance(picks, GivenPicks):
        return PicksField(*map(address_of, picks))
    rule, addresses = (
        picks.rule,
        map(address_of, (*(chosen or (None, None)), *picks[1:], picks.rule.expert_scales)),
    )
    return PicksField(*addresses, rule.logit_scale, rule.gain, rule.normalizes)


@functools.cache
def choose_spec(dtype: torch.dtype, macros: tuple[tuple[str, int], ...]) -> KernelSpec:
    own = ("ELEMENT", ELEMENT_TYPES[dtype]), ("WARPS", _CHOOSING_WARPS)
    return KernelSpec(SOURCES / "choose.cu", "choose", (*own, *macros))


@functools.cache
def combine_spec(dtype: torch.dtype, picks: int) -> KernelSpec:
    element = ELEMENT_TYPES[dtype]
    return KernelSpec.of(
        SOURCES / "combine.cu", "combine", ELEMENT=element, PICKS=picks, BLOCK_THREADS=_COMBINING_THREADS
    )


def choose(scored: ScoredPicks) -> GivenPicks:
    logits, chosen = scored.logits, scored.blank()
    spec, blocks = choose_spec(logits.dtype, pick_macros(scored)), ceil_div(len(logits), _CHOOSING_WARPS)
    fields = picks_field(scored, chosen)
    launch_overlapped(
        spec, logits.device, _ChooseParams, blocks, 32 * _CHOOSING_WARPS, picks=fields, tokens=len(logits)
    )
    return chosen


def sort(experts: Tensor, count: int, size: int) -> Groups:
    """Put the picks `experts`, of `count` in all, into groups of at most `size`."""
    picks = experts.numel()
    most = min(picks, (picks + count * (size - 1)) // size)
    order, groups = (experts.new_empty(shape, dtype=torch.int32) for shape in (picks, (most, 4)))
    sizes = {"picks": picks, "expert_count": count, "group_size": size, "max_groups": most}
    launch_overlapped(
        SORT,
        experts.device,
        _SortParams,
        1,
        MAX_EXPERTS,
        experts=experts,
        order=order,
        groups=groups,
        **sizes,
    )
    return Groups(order, groups, size)


def combine(picked: Tensor, picks: GivenPicks, count: int, addend: Tensor | None) -> Tensor:
    """Weigh and add the outputs [tokens * picks, features] of `count` experts, to [tokens, features]."""
    tokens, features = len(picks.experts), picked.shape[1]
    output, grid = picked.new_empty(tokens, features), (tokens, ceil_div(features, 8 * _COMBINING_THREADS), 1)
    fields = picks._asdict() | {
        "picked": picked,
        "addend": addend,
        "features": features,
        "expert_count": count,
    }
    spec = combine_spec(picked.dtype, picks.per_token)
    launch_overlapped(spec, picked.device, _CombineParams, grid, _COMBINING_THREADS, output=output, **fields)
    return output
