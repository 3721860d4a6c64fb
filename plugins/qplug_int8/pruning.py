"""2:4 pruning by magnitude."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def pad_to_groups(tensor: Tensor) -> Tensor:
    """Add zeros until the last dimension is a multiple of four."""
    missing = -tensor.shape[-1] % 4
    return functional.pad(tensor, (0, missing)) if missing else tensor


def largest_pairs(weight: Tensor) -> Tensor:
    """A mask of the two largest magnitudes in each four along the last dimension. The first wins a tie."""
    # Six comparisons are many times quicker than `topk` over so short a dimension.
    a, b, c, d = weight.abs().unflatten(-1, (-1, 4)).movedim(-1, 0).contiguous()
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
    wins = ((ab, ac, ad), (~ab, bc, bd), (~ac, ~bc, cd), (~ad, ~bd, ~cd))
    return torch.stack([x & (y | z) | y & z for x, y, z in wins], -1).flatten(-2)
