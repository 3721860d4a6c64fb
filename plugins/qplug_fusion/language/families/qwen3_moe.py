"""Qwen3-MoE is Qwen3 with routed experts in some or all of its layers."""

from typing import Any

from qplug_fusion.language.families.llama import attention_of, mlp_of, model_of, norm_of
from qplug_fusion.language.families.mixtral import experts_of
from qplug_fusion.language.families.qwen3 import normed_heads
from qplug_fusion.language.parts import LanguageModel, Layer


def _layer(block: Any) -> Layer:
    attention, mlp = attention_of(block, normed_heads(block.self_attn)), block.mlp
    norm = norm_of(block.post_attention_layernorm)
    if not hasattr(mlp, "experts"):
        return Layer(attention, mlp_of(norm, mlp))
    return Layer(attention, experts_of(norm, mlp.gate, mlp.experts, normalizes=mlp.gate.norm_topk_prob))


def describe(model: Any) -> LanguageModel:
    return model_of(model, _layer)
