"""gpt-oss has sinks in its attention, a window in every other layer, and experts with biases."""

from typing import Any

from torch import Tensor

from qplug_fusion.language.attention import heads_of
from qplug_fusion.language.families.llama import attention_of, model_of, norm_of
from qplug_fusion.language.families.mixtral import experts_of
from qplug_fusion.language.parts import LanguageModel, Layer


def _layer(block: Any) -> Layer:
    attention, norm = block.self_attn, norm_of(block.post_attention_layernorm)
    heads = heads_of(attention, attention.sliding_window, sinks=attention.sinks.detach())
    return Layer(attention_of(block, heads), experts_of(norm, block.mlp.router, block.mlp.experts))


def _angles(rotary: Any, like: Tensor, positions: Tensor) -> list[Tensor]:
    """Its rotary embedding gives each angle once, and not for both halves of a head."""
    return [each.tile(2) for each in rotary(like, positions)]


def describe(model: Any) -> LanguageModel:
    return model_of(model, _layer, angles=_angles)
