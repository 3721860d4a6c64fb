"""Attention over a whole prompt, on torch's kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from qplug_fusion.language.batch import Batch, lengthened
from qplug_kernels.decoder import attention
from qplug_kernels.decoder.terms import Heads, LayerCache
from qplug_kernels.runtime import nvidia_capability

# From Hopper on, cuDNN is the quickest. But it plans anew for each length, which takes longer than most
# prompts do, so it gets only long ones, padded to few lengths.
_LONG_PROMPT, _LENGTH_STEP = 2048, 256
_CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
# With a mask, this many queries go at a time, so that neither it nor the work outside a window grows large.
_MASKED_QUERIES = 1024
# Flash attention and cuDNN take no wider heads.
_MAX_FLASH_WIDTH = 256


def attend_prompt(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache, batch: Batch
) -> Tensor:
    """Fill the cache, and map the projections [batch, tokens, features] to [batch, tokens, heads * width]."""
    queries, keys, values = attention.store_prompt(query, key, value, heads, cache)
    length = queries.shape[2]
    if not batch.is_padded and heads.sinks is None and (heads.window or length) >= length:
        mixed = _attend(queries, keys, values, heads, None)
    elif queries.is_cuda and heads.width <= _MAX_FLASH_WIDTH:
        mixed = _attend_in_runs(queries, keys, values, heads, batch.runs)
    else:
        starts = range(0, length, _MASKED_QUERIES)
        mixed = torch.cat(
            [_attend_masked(queries, keys, values, start, heads, cache.padding) for start in starts], 2
        )
    mixed = mixed.transpose(1, 2)
    if heads.is_gated:
        mixed = mixed * query.unflatten(-1, (-1, 2, heads.width))[..., 1, :].sigmoid()
    return mixed.flatten(2).contiguous()


def _attend_in_runs(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, runs: Tensor) -> Tensor:
    """A prompt's padding counts as a sequence of its own, which takes no mask.

    Only the operator beneath `scaled_dot_product_attention` takes such runs or a window, and gives log sums.
    """
    size, _, length, _ = queries.shape
    # At 1 the operator would take it that no run is empty.
    longest = max(length, 2)
    mixed, log_sums, *_ = torch.ops.aten._flash_attention_forward.default(
        *(each.transpose(1, 2).flatten(0, 1) for each in (queries, keys, values)),
        cum_seq_q=runs,
        cum_seq_k=runs,
        max_q=longest,
        max_k=longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=heads.scale,
        window_size_left=min(heads.window or longest, longest) - 1,
        window_size_right=0,
    )
    if heads.sinks is not None:
        # A sink takes its share of the softmax, and has no value.
        mixed.mul_((log_sums.T - heads.sinks).sigmoid_()[..., None])
    output: Tensor = mixed.unflatten(0, (size, length)).transpose(1, 2)
    return output


def _attend_masked(
    queries: Tensor, keys: Tensor, values: Tensor, start: int, heads: Heads, padding: Tensor
) -> Tensor:
    end = min(start + _MASKED_QUERIES, queries.shape[2])
    window = heads.window or end
    oldest = max(0, start + 1 - window)
    slots = torch.arange(oldest, end, device=queries.device)
    distances = slots[start - oldest :, None] - slots
    # Padding attends to itself, since a query with no key at all would give NaN.
    seen = (distances == 0) | ((distances > 0) & (distances < window) & (slots >= padding[:, None, None]))
    return _attend(
        queries[:, :, start:end], keys[:, :, oldest:end], values[:, :, oldest:end], heads, seen[:, None]
    )


def _attend(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, seen: Tensor | None) -> Tensor:
    """All are [batch, heads, tokens, width]. Without the mask `seen`, it is causal and has no sinks."""
    length, takes_cudnn = queries.shape[2], False
    if heads.sinks is not None and seen is not None:
        queries, keys, values = _with_sinks(queries, keys, values, heads.sinks.float() / heads.scale)
        seen = functional.pad(seen, (1, 0), value=True)
    if seen is not None or heads.width > _MAX_FLASH_WIDTH:
        # The one kernel that takes these wants a key head for each query head.
        keys, values = (each.repeat_interleave(heads.queries // heads.keys, 1) for each in (keys, values))
    elif length >= _LONG_PROMPT and nvidia_capability(queries.device) >= (9, 0):
        takes_cudnn = True
        slots = keys.shape[2] + -keys.shape[2] % _LENGTH_STEP
        queries, keys, values = (lengthened(each, slots) for each in (queries, keys, values))
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True) if takes_cudnn else _without_cudnn():
        mixed = functional.scaled_dot_product_attention(
            queries,
            keys,
            values,
            seen,
            is_causal=seen is None,
            scale=heads.scale,
            enable_gqa=keys.shape[1] < heads.queries,
        )
    return mixed[:, :, :length, : heads.width]


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """`sdpa_kernel` would take the host longer than the attention of a short prompt takes the GPU."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _with_sinks(queries: Tensor, keys: Tensor, values: Tensor, scores: Tensor) -> list[Tensor]:
    """Put a key in front that has no value, and whose product with each head's queries is its score.

    torch's kernels know no sinks, so heads get 8 more features. Two of them carry a score to 16 bits.
    """
    queries = functional.pad(queries, (0, 8))
    keys, values = (functional.pad(each, (0, 8, 1, 0)) for each in (keys, values))
    coarse = scores.to(queries.dtype)
    queries[..., -2:] = torch.stack([coarse, scores - coarse], 1)[:, None]
    keys[:, :, 0, -2:] = 1
    return [queries, keys, values]
