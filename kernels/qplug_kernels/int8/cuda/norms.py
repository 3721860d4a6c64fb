"""The normalizations that a layer takes on: in its quantize pass, or in its scales."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime.params import is_vector_of

# `group_terms` gives each channel of a group one thread of a block.
_MAX_GROUP_CHANNELS = 256


@dataclass(frozen=True)
class Norm:
    """LayerNorm before a linear layer or, with `groups`, GroupNorm and perhaps SiLU before a convolution.

    `weight` and `bias` are [features]. Without a bias it is an RMSNorm.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None
    epsilon: float
    groups: int | None = None
    silu: bool = False

    @classmethod
    def of(cls, module: object, dtype: torch.dtype, device: torch.device, silu: bool = False) -> Norm | None:
        """`None` unless the kernels can apply this module to inputs of that dtype on that device."""
        if not isinstance(module, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm) or module.eps is None:
            return None
        terms = [module.weight] if isinstance(module, nn.RMSNorm) else [module.weight, module.bias]
        if not all(is_vector_of(term, dtype, device) for term in terms):
            return None
        groups = module.num_groups if isinstance(module, nn.GroupNorm) else None
        if groups and len(module.weight) // groups > _MAX_GROUP_CHANNELS:
            return None
        weight, *bias = (term.detach() for term in terms)
        return cls(weight, next(iter(bias), None), module.eps, groups, silu)


def with_batch_norm(weights: Int8Weights, norm: Any) -> Int8Weights:
    """The layer followed by an `nn.BatchNorm2d` in evaluation mode, which scales and shifts each channel."""
    gain = (norm.running_var.float() + norm.eps).rsqrt() * (norm.weight.detach() if norm.affine else 1)
    bias = ((0 if weights.bias is None else weights.bias.detach()) - norm.running_mean.float()) * gain
    return replace(
        weights, scale=weights.scale * gain, bias=bias + norm.bias.detach() if norm.affine else bias
    )
