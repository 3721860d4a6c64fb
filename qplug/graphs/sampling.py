"""transformers' sampling filters and its choice of a token, without a sort or softmax of the vocabulary.

Scores are float32 [batch, width], padded with minus infinity to a multiple of `CHUNK`. One thread block
reduces a long row slowly, so every reduction goes over chunks first. Nothing here waits for the GPU.
"""

from __future__ import annotations

import torch
from torch import Tensor

CHUNK, _SMALL_CHUNK = 512, 16
# Any `top_p` keeps one token, and this one is still above zero in float32.
_MIN_TOP_P = 1e-30


def largest(scores: Tensor, values: Tensor) -> Tensor:
    """Give the first index [batch, 1] of each row's largest score, and write it to `values` [batch, 1]."""
    maxima, places = _chunks(scores).max(-1)
    _, chunk = torch.max(maxima, -1, keepdim=True, out=(values, places.new_empty(values.shape)))
    return places.gather(1, chunk).add_(chunk, alpha=CHUNK)


def penalized(scores: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Apply the repetition penalty where `seen`, a bool tensor of the scores' shape, is set."""
    # This multiplies the negative scores and divides the others, with one kernel fewer than a test of signs.
    pick = torch.minimum if penalty > 1 else torch.maximum
    return torch.where(seen, pick(scores * penalty, scores / penalty), scores)


def sampling_weights(scores: Tensor, top_k: int | None, top_p: float | None, min_p: float | None) -> Tensor:
    """Give each token's probability after the three filters, as a multiple of the likeliest one's."""
    if top_k is None and top_p is not None:
        from transformers import TopPLogitsWarper

        # Any number of tokens may be kept, so only a sort finds them.
        scores = TopPLogitsWarper(top_p)(None, scores)
    if top_k is None:
        weights = (scores - _chunks(scores).amax(-1).amax(-1, keepdim=True)).exp_()
    else:
        top = _top_scores(scores, min(top_k, scores.shape[1]))
        dropped = scores < top[:, -1:] if top_p is None else _outside_top_p(scores, top, top_p)
        weights = (scores - top[:, :1]).exp_().masked_fill_(dropped, 0)
    return weights if min_p is None else weights.masked_fill_(weights < min_p, 0)


def _chunks(scores: Tensor) -> Tensor:
    return scores.view(len(scores), -1, CHUNK)


def _top_scores(scores: Tensor, count: int) -> Tensor:
    """Give the largest scores [batch, count], falling. They lie in as many chunks with the largest maxima."""
    for width in (CHUNK, _SMALL_CHUNK):
        chunks = scores.view(len(scores), -1, width)
        best = chunks.amax(-1).topk(min(count, chunks.shape[1]), sorted=False).indices
        scores = chunks.gather(1, best[:, :, None].expand(-1, -1, width)).flatten(1)
    return scores.topk(count).values


def _outside_top_p(scores: Tensor, top: Tensor, top_p: float) -> Tensor:
    """Mark the tokens that top-k and then top-p drop, given the k largest scores.

    Top-k keeps every token that ties with the k-th, however many they are. Top-p keeps a token while those
    before it hold less than `top_p` of the mass, and of two that tie, the later one comes first.
    """
    weights = (top - top[:, :1]).exp_()
    # Comparing straight into numbers saves the kernel that would convert them.
    in_top_k = _chunks(torch.ge(scores, top[:, -1:], out=torch.empty_like(scores))).sum(-1)
    last_count = in_top_k.sum(-1, keepdim=True) - (top.shape[1] - 1)
    if top.shape[1] == 1:
        edge, room = top, last_count * max(top_p, _MIN_TOP_P)
    else:
        running = weights[:, :-1].cumsum(-1)
        budget = torch.addcmul(running[:, -1:], last_count, weights[:, -1:]) * max(top_p, _MIN_TOP_P)
        place = torch.searchsorted(running, budget)
        edge = top.gather(1, place)
        # This many of the tokens that tie at the edge fit into what the likelier ones leave.
        room = (budget - (weights * (top > edge)).sum(-1, keepdim=True)) / weights.gather(1, place)
    ties = torch.eq(scores, edge, out=torch.empty_like(scores, dtype=torch.int32))
    # A scan of one long row uses the whole GPU, and a scan of several rows does not.
    ranks = ties.view(-1).cumsum(0, dtype=torch.int32).view_as(ties)
    return torch.where(ranks[:, -1:] - ranks < room, scores < edge, scores <= edge)
