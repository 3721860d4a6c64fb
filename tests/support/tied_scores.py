"""Scores that are hard to filter, and transformers' filters for them."""

import math

import torch
import transformers


def warpers(top_k=None, top_p=None, min_p=None):
    kinds = (transformers.TopKLogitsWarper, transformers.TopPLogitsWarper, transformers.MinPLogitsWarper)
    pairs = zip(kinds, (top_k, top_p, min_p), strict=True)
    return transformers.LogitsProcessorList(kind(value) for kind, value in pairs if value is not None)


def tied_logits(vocabulary, device):
    """Give rows with no ties, with those of BF16, with thousands at either edge, and with few candidates."""
    rows = torch.randn(9, vocabulary)
    rows[1] = (rows[1] + 20).bfloat16()
    rows[2] = rows[2].round()
    rows[3] = 0
    rows[4] = rows[4].clamp(max=1)
    rows[5] = 9.0 * (torch.arange(vocabulary) % 1000 == 7)
    rows[6, 3:] = -math.inf
    rows[7, 130:170] += 5
    rows[8] = (8 * rows[8]).round()
    return rows.to(device)
