"""The decoder's kernels in plain torch and FP32. The modules that launch them give the shapes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.decoder.terms import DeltaRule, DeltaState, Heads, LayerCache, Pending, RmsNorm


def _normalized(x: Tensor, norm: RmsNorm) -> Tensor:
    plain = functional.rms_norm(x.float(), norm.weight.shape, eps=norm.epsilon)
    return (plain * (norm.weight.float() + norm.offset)).to(x.dtype)


def rms_norm(x: Tensor, norm: RmsNorm, pending: Pending | None = None) -> tuple[Tensor, Tensor]:
    if pending is not None:
        addend, *others = (
            map(_normalized, pending.addends, pending.norms) if pending.norms else pending.addends
        )
        addend = sum(others, addend)
        addend = addend if pending.after is None else _normalized(addend, pending.after)
        total = x.float() + pending.addend_gain * addend.float()
        x = (total if pending.gain is None else total * pending.gain).to(x.dtype)
    return x, _normalized(x, norm)


def apply_gate(gates: Tensor, values: Tensor, gate: str) -> Tensor:
    wide, approximation = gates.float(), "tanh" if gate == "gelu_tanh" else "none"
    opened = functional.silu(wide) if gate == "silu" else functional.gelu(wide, approximate=approximation)
    return (opened * values).to(values.dtype)


def store_prompt(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> list[Tensor]:
    return _store([query, key, value], heads, cache, torch.arange(query.shape[1], device=query.device))


def attend(query: Tensor, key: Tensor, value: Tensor, heads: Heads, cache: LayerCache) -> Tensor:
    slot = int(cache.slot)
    slots = torch.arange(max(0, slot + 1 - (heads.window or slot + 1)), slot + 1, device=query.device)
    prepared, *_ = _store([query, key, value], heads, cache, slots[-1:])
    # A token that is padding sees itself.
    seen = (slots >= cache.padding.clamp(max=slot)[:, None])[:, None, None]
    keys, values = (
        torch.where(seen.mT, each[:, :, slots % each.shape[2]], 0)
        .float()
        .repeat_interleave(heads.queries // heads.keys, 1)
        for each in (cache.keys, cache.values)
    )
    scores = (prepared.float() @ keys.mT * heads.scale).masked_fill(~seen, -torch.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks.float()[:, None, None].expand_as(scores[..., :1])], -1)
    mixed = (scores.softmax(-1)[..., : len(slots)] @ values).transpose(1, 2)
    if heads.is_gated:
        mixed = mixed * query.unflatten(-1, (-1, 2, heads.width))[..., 1, :].float().sigmoid()
    return mixed.flatten(2).to(query.dtype)


def _store(projections: list[Tensor], heads: Heads, cache: LayerCache, slots: Tensor) -> list[Tensor]:
    cosines, sines = (table[:, slots, None].float() for table in (cache.cosines, cache.sines))
    half, dtype = cosines.shape[-1] // 2, projections[0].dtype
    query, key, value = (each.float().unflatten(-1, (-1, heads.width)) for each in projections)
    query = query[:, :, ::2] if heads.is_gated else query
    if heads.norms:
        query, key = map(_normalized, (query, key), heads.norms)
        if heads.normalizes_values:
            value = functional.rms_norm(value, [heads.width], eps=heads.norms[0].epsilon)

    def turned(x: Tensor) -> Tensor:
        first, second, rest = x.tensor_split([half, 2 * half], -1)
        return torch.cat(
            [torch.cat([first, second], -1) * cosines + torch.cat([-second, first], -1) * sines, rest], -1
        )

    prepared = [each.to(dtype).transpose(1, 2) for each in (turned(query), turned(key), value)]
    capacity = cache.keys.shape[2]
    for held, fresh in zip((cache.keys, cache.values), prepared[1:], strict=True):
        held[:, :, slots[-capacity:] % capacity] = fresh[:, :, -capacity:]
    return prepared


def apply_delta_rule(inputs: Sequence[Tensor], rule: DeltaRule, state: DeltaState, is_prompt: bool) -> Tensor:
    projected, gates, strengths, steps = (each.float() for each in inputs)
    first, taps = 0 if is_prompt else int(state.slot), rule.taps.shape[1]
    slots = torch.arange(first - taps, first + gates.shape[1], device=gates.device)
    is_real = (slots >= state.padding[:, None])[..., None]
    window = torch.cat([state.history[:, slots[:taps] % taps].float(), projected], 1).where(is_real, 0)
    written = slice(-taps if is_prompt else -1, None)
    state.history[:, slots[written] % taps] = window[:, written].to(state.history.dtype)
    mixed = functional.silu((window[:, 1:].unfold(1, taps, 1) * rule.taps.float()).sum(-1))

    *pair, values = mixed.tensor_split([rule.key_heads * rule.key_width * each for each in (1, 2)], -1)
    pair = [
        each.unflatten(-1, (-1, rule.key_width)).repeat_interleave(rule.value_heads // rule.key_heads, 2)
        for each in pair
    ]
    queries, keys = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in pair)
    rates = rule.log_rates.float().exp() * functional.softplus(steps + rule.step_biases.float())
    decays, strengths = (-rates * is_real[:, taps:]).exp(), strengths.sigmoid() * is_real[:, taps:]
    memory, outputs = state.state.zero_() if is_prompt else state.state, []
    for token, value in enumerate(values.unflatten(-1, (-1, rule.value_width)).unbind(1)):
        memory *= decays[:, token, :, None, None]
        key = keys[:, token, :, None]
        memory += ((value - (memory * key).sum(-1)) * strengths[:, token, :, None])[..., None] * key
        outputs.append((memory * queries[:, token, :, None]).sum(-1) * rule.key_width**-0.5)
    return (_normalized(torch.stack(outputs, 1), rule.norm).flatten(2) * functional.silu(gates)).to(
        inputs[0].dtype
    )
