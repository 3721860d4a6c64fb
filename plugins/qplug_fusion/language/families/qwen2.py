"""Qwen2 is Llama with a window in some layers."""

from typing import Any

from qplug_fusion.language.attention import heads_of
from qplug_fusion.language.families.llama import layer_of, model_of
from qplug_fusion.language.parts import LanguageModel


def describe(model: Any) -> LanguageModel:
    return model_of(
        model, lambda block: layer_of(block, heads_of(block.self_attn, block.self_attn.sliding_window))
    )
