"""Phi-3 has Q, K and V in one linear layer, and its gates and values in another."""

from typing import Any

from qplug_fusion.language.attention import Attention, heads_of
from qplug_fusion.language.families.llama import model_of, norm_of
from qplug_fusion.language.feed_forward import GatedMlp
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading, Writing


def _layer(block: Any) -> Layer:
    attention, mlp = block.self_attn, block.mlp
    heads, norm = (
        heads_of(attention, attention.config.sliding_window),
        norm_of(block.post_attention_layernorm),
    )
    return Layer(
        Attention(
            Reading(norm_of(block.input_layernorm), [attention.qkv_proj]), heads, Writing(attention.o_proj)
        ),
        GatedMlp(norm, [mlp.gate_up_proj], mlp.activation_fn, Writing(mlp.down_proj)),
    )


def describe(model: Any) -> LanguageModel:
    return model_of(model, _layer, restarts_long=True)
