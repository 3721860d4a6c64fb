"""Moves smoothing factors out of the layers, for formats that have no place for them.

A factor on a layer's input is a factor on the matching output of the norm or the layer before it, provided
that only products stand between the two, and that all who read that output have the same factors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import qplug

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Within a block: each source, and the layers that read it.
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.up_proj": ("mlp.down_proj",),
    "self_attn.v_proj": ("self_attn.o_proj",),
}


def foldable_options(model: Any, options: Any) -> dict[str, str]:
    """The options with which `dense` smooths only where the factors can be folded."""
    if options.smooth is False or model.config.model_type not in _FAMILIES:
        return {"smooth": "false"}
    if not _shares_values(model.config):
        return {}
    return {"unsmoothed": "+".join(dict.fromkeys([*filter(None, [options.unsmoothed]), "*.o_proj"]))}


def unsmoothed_parts(
    model: Any, layers: Mapping[str, qplug.Codes]
) -> Iterator[tuple[str, Tensor | qplug.Codes]]:
    """The model's state on the CPU, with each compressed layer's codes as its `weight`, and no smoothing."""
    gains = _output_gains(model, layers)
    for name in layers:
        codes = replace(layers[name], input_scale=None)
        # A compressed table holds its codes in a layer named "rows", which a tied head is too.
        yield (
            f"{name.removesuffix('.rows')}.weight",
            replace(codes, scales=_scaled(codes.scales, gains.get(name))),
        )
        if (bias := model.get_submodule(name).bias) is not None:
            yield f"{name}.bias", _scaled(bias.detach().cpu(), gains.get(name))
    compressed = set(map(model.get_submodule, layers))
    inner = tuple(
        f"{name}." for name, each in model.named_modules(remove_duplicate=False) if each in compressed
    )
    for key, tensor in model.state_dict().items():
        if not key.startswith(inner) and key not in model.all_tied_weights_keys:
            yield key, _scaled(tensor.cpu(), gains.get(key.rpartition(".")[0]))


def _shares_values(config: Any) -> bool:
    """Several heads then read one row of `v_proj`, each with a factor of its own."""
    return bool(config.num_key_value_heads != config.num_attention_heads)


def _output_gains(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, Tensor]:
    """For each norm or layer that takes on factors, those for its outputs."""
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


def _scaled(tensor: Tensor, gain: Tensor | None) -> Tensor:
    """`tensor` is [N] or [N, ...], and `gain` [N]."""
    return tensor if gain is None else (tensor.movedim(0, -1) * gain).movedim(-1, 0).to(tensor.dtype)
