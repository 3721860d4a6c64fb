"""A normalization that a quantize pass applies on the way."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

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

    @classmethod
    def of(cls, module: object, dtype: torch.dtype, device: torch.device, silu: bool = False) -> Norm | None:
        """`None` unless the kernels can apply this module to inputs of that dtype on that device."""
        if (
            not isinstance(module, nn.LayerNorm | nn.GroupNorm)
            or module.weight is None
            or module.bias is None
        ):
            return None
        terms, features = (module.weight.detach(), module.bias.detach()), len(module.weight)
        groups = module.num_groups if isinstance(module, nn.GroupNorm) else None
        if (
            device.type != "cuda"
            or features % VECTOR
            or (groups and features // groups > _MAX_GROUP_CHANNELS)
        ):
            return None
        suited = all(
            (term.shape, term.dtype, term.device) == ((features,), dtype, device)
            and term.is_contiguous()
            and term.data_ptr() % 16 == 0
            for term in terms
        )
        return cls(*terms, module.eps, groups, silu) if suited else None
