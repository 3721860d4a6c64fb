"""Finds a model's experts, in transformers' stacks or in the layers that qplug has made of those."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# transformers finds the scheme of the experts by a pattern that names them.
EXPERTS_TARGET = r"re:.*\.experts\.\d+\..*"


def is_expert(name: str) -> bool:
    return re.match(EXPERTS_TARGET.removeprefix("re:"), name) is not None


def holders(model: nn.Module) -> dict[str, Any]:
    """Give the modules whose stacks qplug has made into layers. Expert 3 is the child "3"."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "former_parameters") and not isinstance(module, nn.Embedding)
    }


def stacks(model: nn.Module) -> dict[str, Any]:
    """Give the modules that still have their experts in stacks."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module._parameters.get("down_proj"), "ndim", 0) == 3 and name.endswith(".experts")
    }


def expert_layers(model: nn.Module) -> list[str]:
    """Name the layers that qplug has made of stacks."""
    return [
        name
        for prefix, module in holders(model).items()
        for name, layer in module.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear)
    ]


def holder_of(model: nn.Module, layer: str) -> Any:
    """Give the module that holds an expert's layer, or `None` for another layer."""
    module = model.get_submodule(layer.rsplit(".", 2)[0]) if layer.count(".") > 1 else None
    return module if hasattr(module, "former_parameters") else None


def has_halves(holder: Any) -> bool:
    """Return whether the gate's rows come before those of the up projection. gpt-oss has them by turns."""
    return holder is not None and getattr(holder, "is_concatenated", True)


def is_llama4(module: nn.Module) -> bool:
    """transformers gives each of these experts layers of its own whenever a checkpoint is compressed."""
    return type(module).__name__ == "Llama4TextExperts"


def is_transposed(holder: Any) -> bool:
    """Return whether its stacks are [experts, inputs, outputs]."""
    return getattr(holder, "is_transposed", is_llama4(holder))


def restacked(
    model: nn.Module, state: Mapping[str, Tensor], compressed: Collection[str]
) -> dict[str, Tensor]:
    """Give a block whose experts are all float its stacks back."""
    whole = dict(state)
    taken = {name.rsplit(".", 2)[0] for name in compressed}
    for name, holder in holders(model).items():
        for stack in () if name in taken else holder.former_parameters:
            role = f"{stack.removesuffix('_bias')}.{'bias' if stack.endswith('_bias') else 'weight'}"
            if f"{name}.0.{role}" in whole:
                parts = torch.stack(
                    [whole.pop(f"{name}.{index}.{role}") for index in range(holder.num_experts)]
                )
                whole[f"{name}.{stack}"] = parts.mT if parts.ndim == 3 and is_transposed(holder) else parts
    return whole


def float_experts_apart(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    apart = dict(tensors)
    for name, module in model.named_modules():
        if is_llama4(module) and f"{name}.down_proj" in apart:
            gate, up = apart.pop(f"{name}.gate_up_proj").chunk(2, -1)
            roles = {"gate_proj": gate, "up_proj": up, "down_proj": apart.pop(f"{name}.down_proj")}
            for role, stack in roles.items():
                apart |= {f"{name}.{index}.{role}.weight": weight.T for index, weight in enumerate(stack)}
    return apart
