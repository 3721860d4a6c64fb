"""A normalization that a quantize pass applies on the way."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from qplug_kernels.int8.cuda.problem import VECTOR

# `group_terms` gives each channel of a group one thread of a block.
_MAX_GROUP_CHANNELS = 256


@dataclass(frozen=True)
class Norm:
    """LayerNorm before a linear layer or, with `groups`, GroupNorm and perhaps SiLU before a convolution.

    `weight` and `bias` are [features].
    """

    weight: torch.Tensor
    bias: torch.Tensor
    epsilon: float
    groups: int | None = None
    silu: bool = False

    def suits(self, x: torch.Tensor) -> bool:
        """Whether the kernels can apply this to [..., features] or [images, features, height, width]."""
        features = x.shape[1 if self.groups else -1]
        if features % VECTOR or (self.groups and features // self.groups > _MAX_GROUP_CHANNELS):
            return False
        return x.is_cuda and all(
            (term.shape, term.dtype, term.device) == ((features,), x.dtype, x.device)
            and term.is_contiguous()
            and term.data_ptr() % 16 == 0
            for term in (self.weight, self.bias)
        )
