"""A normalization that a quantize pass applies on the way."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Norm:
    """LayerNorm before a linear layer, or GroupNorm (with `groups`, and perhaps SiLU) before a convolution.

    `weight` and `bias` are contiguous [features] in the input's dtype, and 8 divides the features.
    """

    weight: torch.Tensor
    bias: torch.Tensor
    epsilon: float
    groups: int = 1
    silu: bool = False
