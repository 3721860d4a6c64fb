"""Launches the kernel of a Gated DeltaNet layer."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qplug_kernels.decoder.rows import SOURCES
from qplug_kernels.decoder.terms import DeltaRule, DeltaState
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, device_info
from qplug_kernels.runtime.overlapped import launch_overlapped, one_block_each
from qplug_kernels.runtime.params import ceil_div, floats, integers, pointers, structure

# A lane takes four features of a head.
WIDTH_STEP, MAX_WIDTH = 4, 128
_SOURCE, _PROMPT_CHUNK = SOURCES / "delta_rule.cu", 8

_Params = structure(
    "DeltaRuleParams",
    pointers("projected gates strengths steps taps log_rates step_biases norm_weight"),
    pointers("slot padding history state output"),
    floats("norm_epsilon"),
    integers("batch tokens key_heads value_heads"),
)


def _lanes_and_warps(rule: DeltaRule) -> tuple[int, int]:
    """The lanes that share four columns of the state, and the warps that hold all of it."""
    lanes = math.gcd(8, rule.key_width // 4)
    return lanes, ceil_div(rule.value_width // 4 * lanes, 32)


def spec(rule: DeltaRule, dtype: torch.dtype, is_prompt: bool) -> KernelSpec:
    lanes, warps = _lanes_and_warps(rule)
    macros: dict[str, str | int] = {
        "ELEMENT": ELEMENT_TYPES[dtype],
        "LOG_RATE": ELEMENT_TYPES[rule.log_rates.dtype],
        "STEP_BIAS": ELEMENT_TYPES[rule.step_biases.dtype],
        "KEY_WIDTH": rule.key_width,
        "VALUE_WIDTH": rule.value_width,
        "TAPS": rule.taps.shape[1],
        "LANES": lanes,
        "STATE_WARPS": warps,
        "CHUNK": _PROMPT_CHUNK if is_prompt else 1,
        "PROMPT": is_prompt,
    }
    return KernelSpec(_SOURCE, "delta_rule", tuple(macros.items()))


def apply_delta_rule(inputs: Sequence[Tensor], rule: DeltaRule, state: DeltaState, is_prompt: bool) -> Tensor:
    """Give [batch, tokens, value heads * value width]. A prompt starts the state anew.

    `inputs` are contiguous and 16-bit [batch, tokens, features]: Q, K and V side by side, the norm's gates,
    and for each value head the strength and the step of the rule.
    """
    projected, gates, strengths, steps = inputs
    output, (lanes, warps) = torch.empty_like(gates), _lanes_and_warps(rule)
    blocks, shared_bytes = len(gates) * rule.value_heads, 0
    if not is_prompt:
        state_bytes = 32 * warps // lanes * 4 * rule.key_width * 4
        blocks, shared_bytes = one_block_each(blocks, state_bytes, device_info(gates.device))
    launch_overlapped(
        spec(rule, gates.dtype, is_prompt),
        gates.device,
        _Params,
        blocks,
        32 * (warps + 3),
        shared_bytes,
        projected=projected,
        gates=gates,
        strengths=strengths,
        steps=steps,
        taps=rule.taps,
        log_rates=rule.log_rates,
        step_biases=rule.step_biases,
        norm_weight=rule.norm.weight,
        output=output,
        norm_epsilon=rule.norm.epsilon,
        batch=len(gates),
        tokens=gates.shape[1],
        key_heads=rule.key_heads,
        value_heads=rule.value_heads,
        **vars(state),
    )
    return output
