"""Llama, whose names most other families keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qplug_fusion.language.attention import Attention, heads_of
from qplug_fusion.language.feed_forward import GatedMlp
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.terms import Heads, RmsNorm


def epsilon_of(norm: Any) -> float:
    """Its name differs between families, and between versions of transformers."""
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


def norm_of(module: Any) -> RmsNorm:
    return RmsNorm(module.weight.detach(), epsilon_of(module))


def attention_of(block: Any, heads: Heads, **joining: Any) -> Attention:
    """`joining` says how the output joins the residual, as `Writing` takes it."""
    own = block.self_attn
    inputs = Reading(norm_of(block.input_layernorm), [own.q_proj, own.k_proj, own.v_proj])
    return Attention(inputs, heads, Writing(own.o_proj, **joining))


def mlp_of(norm: RmsNorm, mlp: Any, **joining: Any) -> GatedMlp:
    return GatedMlp(norm, [mlp.gate_proj, mlp.up_proj], mlp.act_fn, Writing(mlp.down_proj, **joining))


def layer_of(block: Any, heads: Heads) -> Layer:
    return Layer(attention_of(block, heads), mlp_of(norm_of(block.post_attention_layernorm), block.mlp))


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
