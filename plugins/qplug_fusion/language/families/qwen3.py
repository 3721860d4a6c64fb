"""Qwen3 is Qwen2 with a norm on each head of Q and K."""

from typing import Any

from qplug_fusion.language.attention import heads_of
from qplug_fusion.language.families.llama import layer_of, model_of, norm_of
from qplug_fusion.language.parts import LanguageModel, Layer


def _layer(block: Any) -> Layer:
    attention = block.self_attn
    norms = norm_of(attention.q_norm), norm_of(attention.k_norm)
    return layer_of(block, heads_of(attention, attention.sliding_window, norms))


def describe(model: Any) -> LanguageModel:
    return model_of(model, _layer)
