"""Gives experts the names and the separate gates under which their readers look for them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import qplug
from qplug_export.advice import joined

# transformers finds the scheme of the experts by a pattern that names them.
EXPERTS_TARGET = r"re:.*\.experts\.\d+\..*"
MIN_GROUP = 32
_EXPERT = re.compile(r"(?P<block>.*)\.\w+\.experts\.(?P<index>\d+)\.(?P<role>gate_up_proj|down_proj)")
# The module around the experts, and an expert's gate, up and down projections.
_NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "deepseek_v3"), ("mlp", "gate_proj", "up_proj", "down_proj")),
}


def expert_options(model: Any, backend: str, options: Any, excluded: str | None) -> dict[str, str]:
    """transformers reads experts back only as weight-only integers of one scheme, in some families."""
    features = {model.get_submodule(name).in_features for name in expert_layers(model)}
    features.update(size for each in model.modules() if _is_stack(each) for size in each.down_proj.shape[1:])
    if not features:
        return {}
    if model.config.model_type in _NAMES and backend not in ("dense", "fp8"):
        if backend != "int4":
            return {}
        if (group := math.gcd(getattr(options, "group", 128), *features)) >= MIN_GROUP:
            return {"group": str(group)}
    return {"exclude": joined(excluded, "*.experts.*")}


def is_expert(name: str) -> bool:
    return re.match(EXPERTS_TARGET.removeprefix("re:"), name) is not None


def expert_layers(model: nn.Module) -> list[str]:
    """The layers that qplug has made of stacks."""
    return [
        name
        for prefix, module in model.named_modules()
        if hasattr(module, "former_parameters") and not isinstance(module, nn.Embedding)
        for name, layer in module.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear)
    ]


def check_experts(model: Any, compressed: Collection[str]) -> None:
    if not (layers := expert_layers(model)):
        return
    if model.config.model_type not in _NAMES:
        raise qplug.FormatError(f"it has no place for the compressed experts of {type(model).__name__}")
    if any(name not in compressed for name in layers) or any(map(_is_stack, model.modules())):
        raise qplug.FormatError("it needs all experts compressed, or none")


def stored_apart(model: Any, name: str, codes: qplug.Codes) -> Iterator[tuple[str, qplug.Codes]]:
    """Whole rows move, so the codes survive."""
    match = _EXPERT.fullmatch(name)
    if match is None or codes.rounds_inputs:
        raise qplug.FormatError(f"it holds experts such as {name!r} only as weight-only integers")
    parent, gate, up, down = _NAMES[model.config.model_type]
    is_wide = model.dtype == torch.float32
    roles = (down,) if match["role"] == "down_proj" else (gate, up)
    parts = zip(roles, codes.values.chunk(len(roles)), codes.scales.chunk(len(roles)), strict=True)
    for role, values, scales in parts:
        stored = f"{match['block']}.{parent}.experts.{match['index']}.{role}"
        # transformers multiplies in the dtype of the scales.
        yield stored, replace(codes, values=values, scales=scales.float() if is_wide else scales)


def float_experts_apart(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers gives each expert of Llama 4 layers of its own whenever a checkpoint is compressed."""
    apart = dict(tensors)
    for name, module in model.named_modules():
        if type(module).__name__ == "Llama4TextExperts":
            # The stacks are [experts, inputs, outputs].
            gate, up = apart.pop(f"{name}.gate_up_proj").chunk(2, -1)
            stacks = {"gate_proj": gate, "up_proj": up, "down_proj": apart.pop(f"{name}.down_proj")}
            for role, stack in stacks.items():
                apart |= {f"{name}.{index}.{role}.weight": weight.T for index, weight in enumerate(stack)}
    return apart


def _is_stack(module: nn.Module) -> bool:
    return getattr(module._parameters.get("down_proj"), "ndim", 0) == 3
