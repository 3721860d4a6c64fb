"""Attention over a whole prompt, on torch's kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from qplug_kernels.decoder import attention
from qplug_kernels.decoder.terms import Heads, LayerCache
from qplug_kernels.runtime import nvidia_capability

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# From Hopper on, cuDNN is the quickest. But it plans anew for each length, which takes longer than most
# prompts do, so it gets only long ones, padded to few lengths.
_LONG_PROMPT, _LENGTH_STEP = 2048, 256
# With a mask, this many queries go at a time, so that neither it nor the work outside a window grows large.
_MASKED_QUERIES = 1024


def attend_prompt(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache, padded: bool
) -> Tensor:
    """Fills the cache, and maps the projections [batch, tokens, heads * width] to one like the queries'."""
    query = attention.store_prompt(query, key, value, heads, cache).transpose(1, 2)
    length = query.shape[2]
    if padded or (heads.window or length) < length:
        with sdpa_kernel(_BACKENDS):
            starts = range(0, length, _MASKED_QUERIES)
            mixed = torch.cat([_attend_masked(query, start, heads, cache) for start in starts], 2)
    else:
        mixed = _attend_causally(query, heads, cache)
    return mixed.transpose(1, 2).flatten(2).contiguous()


def _attend_causally(query: Tensor, heads: Heads, cache: LayerCache) -> Tensor:
    length, backends = query.shape[2], _BACKENDS
    keys, values = cache.keys[:, :, :length], cache.values[:, :, :length]
    if length >= _LONG_PROMPT and nvidia_capability(query.device) >= (9, 0):
        backends = [SDPBackend.CUDNN_ATTENTION, *backends]
        if missing := -length % _LENGTH_STEP:
            query, keys, values = (functional.pad(each, (0, 0, 0, missing)) for each in (query, keys, values))
    with sdpa_kernel(backends, set_priority=True):
        mixed = functional.scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=heads.scale, enable_gqa=True
        )
    return mixed[:, :, :length]


def _attend_masked(query: Tensor, start: int, heads: Heads, cache: LayerCache) -> Tensor:
    end = min(start + _MASKED_QUERIES, query.shape[2])
    window = heads.window or end
    oldest = max(0, start + 1 - window)
    slots = torch.arange(oldest, end, device=query.device)
    distances = slots[start - oldest :, None] - slots
    # Padding attends to itself, since a query with no key at all would give NaN.
    seen = (distances == 0) | (
        (distances > 0) & (distances < window) & (slots >= cache.padding[:, None, None])
    )
    # The kernel that takes a mask wants a key head for each query head.
    keys, values = (
        each[:, :, oldest:end].repeat_interleave(heads.queries // heads.keys, 1)
        for each in (cache.keys, cache.values)
    )
    return functional.scaled_dot_product_attention(
        query[:, :, start:end], keys, values, seen[:, None], scale=heads.scale
    )
