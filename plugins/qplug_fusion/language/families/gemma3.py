"""Gemma 3 has a norm after each half of a layer too, and other angles in its sliding layers."""

from typing import Any

from qplug_fusion.language.attention import Attention, heads_of
from qplug_fusion.language.families.llama import epsilon_of, mlp_of, model_of
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.terms import RmsNorm


def norm_of(module: Any) -> RmsNorm:
    return RmsNorm(module.weight.detach(), epsilon_of(module), offset=1)


def _layer(block: Any) -> Layer:
    attention = block.self_attn
    return Layer(
        Attention(
            Reading(norm_of(block.input_layernorm), [attention.q_proj, attention.k_proj, attention.v_proj]),
            heads_of(
                attention, attention.sliding_window, (norm_of(attention.q_norm), norm_of(attention.k_norm))
            ),
            Writing(attention.o_proj, norm_of(block.post_attention_layernorm)),
            attention.layer_type,
        ),
        mlp_of(
            norm_of(block.pre_feedforward_layernorm),
            block.mlp,
            after=norm_of(block.post_feedforward_layernorm),
        ),
    )


def describe(model: Any) -> LanguageModel:
    return model_of(model, _layer, norm_of, logit_cap=getattr(model.config, "final_logit_softcapping", None))
