"""The decoder's kernels in plain torch and FP32. `rows.py` and `attention.py` give the shapes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.decoder.terms import Heads, LayerCache, RmsNorm


def rms_norm(x: Tensor, norm: RmsNorm, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
    total = x if addend is None else x + addend
    normalized = functional.rms_norm(total.float(), norm.weight.shape, eps=norm.epsilon)
    return total, (normalized * (norm.weight.float() + norm.offset)).to(x.dtype)


def apply_gate(gates: Tensor, values: Tensor, gate: str) -> Tensor:
    wide, approximation = gates.float(), "tanh" if gate == "gelu_tanh" else "none"
    opened = functional.silu(wide) if gate == "silu" else functional.gelu(wide, approximate=approximation)
    return (opened * values).to(values.dtype)


def store_prompt(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> Tensor:
    return _store(query, key, value, heads, cache, slice(query.shape[1]))


def attend(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> Tensor:
    slot = int(cache.slot)
    query = _store(query, key, value, heads, cache, slice(slot, slot + 1)).transpose(1, 2)
    oldest = cache.padding.clamp(min=slot + 1 - (heads.window or slot + 1))
    seen = (torch.arange(slot + 1, device=query.device) >= oldest[:, None])[:, None, None]
    keys, values = (
        torch.where(seen.mT, each[:, :, : slot + 1], 0).float() for each in (cache.keys, cache.values)
    )
    mixed = functional.scaled_dot_product_attention(
        query.float(), keys, values, seen, scale=heads.scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(2).to(query.dtype)


def _store(
    query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache, slots: slice
) -> Tensor:
    cosines, sines = (table[:, slots, None].float() for table in (cache.cosines, cache.sines))
    half = cosines.shape[-1] // 2

    def prepared(projection: Tensor, role: int) -> Tensor:
        x = projection.float().unflatten(-1, (-1, heads.width))
        x = rms_norm(x, heads.norms[role])[1] if heads.norms else x
        first, second, rest = x.tensor_split([half, 2 * half], -1)
        turned = torch.cat([first, second], -1) * cosines + torch.cat([-second, first], -1) * sines
        return torch.cat([turned, rest], -1).to(projection.dtype)

    cache.keys[:, :, slots] = prepared(key, 1).transpose(1, 2)
    cache.values[:, :, slots] = value.unflatten(-1, (-1, heads.width)).transpose(1, 2)
    return prepared(query, 0)
