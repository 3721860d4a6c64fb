"""Shows separate experts as the stacks that they were, to libraries that look for those."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from qplug.layers.experts import Experts, is_transposed
from qplug.layers.weight_view import WeightView


def stacks_of(experts: Experts, device: torch.device | None = None) -> dict[str, Tensor]:
    """Give each former parameter by its name, read-only and without memory, or empty on the meta device."""
    stacks: dict[str, Tensor] = {}
    for name in experts.former_parameters:
        first = _part(experts, name, 0)
        shape = first.shape[::-1] if is_transposed(experts) else first.shape
        if device is None:
            decode = functools.partial(_stacked, experts, name)
            stacks[name] = WeightView((experts.num_experts, *shape), first.dtype, first.device, decode)
        else:
            stacks[name] = torch.empty(experts.num_experts, *shape, dtype=first.dtype, device=device)
    return stacks


def _part(experts: Experts, name: str, index: int) -> Tensor:
    layer = experts.expert(index).get_submodule(name.removesuffix("_bias"))
    part: Tensor = getattr(layer, "bias" if name.endswith("_bias") else "weight")
    return part


def _stacked(experts: Experts, name: str) -> Tensor:
    stack = torch.stack([_part(experts, name, index) for index in range(experts.num_experts)])
    return stack.mT if is_transposed(experts) and stack.ndim == 3 else stack
