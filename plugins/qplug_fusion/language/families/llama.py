"""Llama, whose names most other families keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qplug_fusion.language.attention import Attention, heads_of
from qplug_fusion.language.feed_forward import GatedMlp
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.terms import Heads, RmsNorm


def norm_of(module: Any) -> RmsNorm:
    return RmsNorm(module.weight.detach(), module.variance_epsilon)


def layer_of(block: Any, heads: Heads) -> Layer:
    attention, mlp = block.self_attn, block.mlp
    inputs = Reading(norm_of(block.input_layernorm), [attention.q_proj, attention.k_proj, attention.v_proj])
    norm = norm_of(block.post_attention_layernorm)
    return Layer(
        Attention(inputs, heads, Writing(attention.o_proj)),
        GatedMlp(norm, [mlp.gate_proj, mlp.up_proj], mlp.act_fn, Writing(mlp.down_proj)),
    )


def model_of(
    model: Any, layer: Callable[[Any], Layer], norm: Callable[[Any], RmsNorm] = norm_of, **extras: Any
) -> LanguageModel:
    """`layer` describes a block, `norm` reads the last norm, and `extras` are fields of the result."""
    body = model.get_decoder()
    layers = [layer(block) for block in body.layers[: body.config.num_hidden_layers]]
    head = Reading(norm(body.norm), [model.lm_head])
    return LanguageModel(body.embed_tokens, body.rotary_emb, layers, head, **extras)


def describe(model: Any) -> LanguageModel:
    return model_of(model, lambda block: layer_of(block, heads_of(block.self_attn)))
