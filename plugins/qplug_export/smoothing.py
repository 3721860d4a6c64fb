"""Moves smoothing factors out of the layers, for formats that have no place for them.

A factor on a layer's input is a factor on the matching output of the norm or the layer before it, provided
that only products stand between the two, and that all who read that output have the same factors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.advice import joined

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Within a block: each source, and the layers that read it.
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.up_proj": ("mlp.down_proj",),
    "self_attn.v_proj": ("self_attn.o_proj",),
}


def foldable_options(model: Any, options: Any) -> dict[str, str]:
    """Give the options with which `dense` smooths only where the factors can be folded."""
    if getattr(options, "smooth", True) is False or model.config.model_type not in _FAMILIES:
        return {"smooth": "false"}
    if not _shares_values(model.config):
        return {}
    return {"unsmoothed": joined(getattr(options, "unsmoothed", None), "*.o_proj")}


def _shares_values(config: Any) -> bool:
    """Several heads then read one row of `v_proj`, each with a factor of its own."""
    return bool(config.num_key_value_heads != config.num_attention_heads)


def output_gains(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, Tensor]:
    """Give the factors [N] for the outputs of each norm or layer that takes some on."""
    factors = {name: scale for name in layers if (scale := layers[name].input_scale) is not None}
    gains = {}
    for source, readers in _sources(model):
        found = [factors.pop(reader) for reader in readers if reader in factors]
        if found and (len(found) < len(readers) or not all(torch.equal(each, found[0]) for each in found)):
            raise qplug.FormatError(f"{' and '.join(readers)} read one input, but are not smoothed alike")
        if found:
            gains[source] = found[0]
    if factors:
        raise qplug.FormatError(f"nothing before {next(iter(factors))!r} can take on its smoothing factors")
    return gains


def _sources(model: Any) -> Iterator[tuple[str, list[str]]]:
    if model.config.model_type not in _FAMILIES:
        return
    for block, module in model.named_modules():
        if hasattr(module, "input_layernorm"):
            for source, readers in _READERS.items():
                if not (source == "self_attn.v_proj" and _shares_values(model.config)):
                    yield f"{block}.{source}", [f"{block}.{reader}" for reader in readers]


def scaled(tensor: Tensor, gain: Tensor | None) -> Tensor:
    """`tensor` is [N] or [N, ...], and `gain` [N]."""
    return tensor if gain is None else (tensor.movedim(0, -1) * gain).movedim(-1, 0).to(tensor.dtype)
