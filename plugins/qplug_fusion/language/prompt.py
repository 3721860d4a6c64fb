"""Attention over a whole prompt, on torch's kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from qplug_kernels.decoder import attention
from qplug_kernels.decoder.terms import Heads, LayerCache

# cuDNN would plan anew for each length of prompt, which takes longer than most prompts do.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# With a mask, this many queries go at a time, so that neither it nor the work outside a window grows large.
_MASKED_QUERIES = 1024


def attend_prompt(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache, padded: bool
) -> Tensor:
    """Fills the cache, and maps the projections [batch, tokens, heads * width] to one like the queries'."""
    query = attention.store_prompt(query, key, value, heads, cache).transpose(1, 2)
    length = query.shape[2]
    with sdpa_kernel(_BACKENDS):
        if padded or (heads.window or length) < length:
            starts = range(0, length, _MASKED_QUERIES)
            mixed = torch.cat([_attend_masked(query, start, heads, cache) for start in starts], 2)
        else:
            keys, values = cache.keys[:, :, :length], cache.values[:, :, :length]
            mixed = functional.scaled_dot_product_attention(
                query, keys, values, is_causal=True, scale=heads.scale, enable_gqa=True
            )
    return mixed.transpose(1, 2).flatten(2).contiguous()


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
