"""What the decoder's kernels and their references are told."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qplug_kernels.runtime.params import is_vector_of


@dataclass(frozen=True)
class RmsNorm:
    """`x / sqrt(mean(x²) + epsilon) * (weight + offset)`, with a weight of [features]."""

    weight: Tensor
    epsilon: float
    offset: float = 0

    @classmethod
    def of(cls, module: object, features: int, dtype: torch.dtype, device: torch.device) -> RmsNorm | None:
        """`None` unless this is an `nn.RMSNorm` that the kernels can apply to such inputs."""
        if not isinstance(module, nn.RMSNorm) or module.eps is None:
            return None
        suited = is_vector_of(module.weight, dtype, device) and len(module.weight) == features
        return cls(module.weight.detach(), module.eps) if suited else None


@dataclass(frozen=True)
class Heads:
    """One layer's attention.

    width: the features of a head.
    window: the most tokens that a query sees, its own included.
    norms: of each query head and each key head, with one epsilon and offset.
    """

    queries: int
    keys: int
    width: int
    scale: float
    window: int | None = None
    norms: tuple[RmsNorm, RmsNorm] | None = None


@dataclass(frozen=True)
class LayerCache:
    """One layer's memory of a batch, by slot. Sequences are padded on the left, so all share their slots.

    keys, values: [batch, key heads, capacity, width].
    cosines, sines: [batch, capacity, rotated features], of each slot's position.
    padding: int64 [batch], the slots before each sequence's first token.
    slot: int64 [], the new token's.
    arrivals: int32 [batch * query heads], zeros for the kernel to count in.
    """

    keys: Tensor
    values: Tensor
    cosines: Tensor
    sines: Tensor
    padding: Tensor
    slot: Tensor
    arrivals: Tensor
