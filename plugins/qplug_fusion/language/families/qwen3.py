"""Qwen3 is Qwen2 with a norm on each head of Q and K."""

from typing import Any

from qplug_fusion.language.attention import heads_of
from qplug_fusion.language.families.llama import layer_of, model_of, norm_of
from qplug_fusion.language.parts import LanguageModel
from qplug_kernels.decoder.terms import Heads


def normed_heads(attention: Any) -> Heads:
    return heads_of(
        attention, attention.sliding_window, (norm_of(attention.q_norm), norm_of(attention.k_norm))
    )


def describe(model: Any) -> LanguageModel:
    return model_of(model, lambda block: layer_of(block, normed_heads(block.self_attn)))
