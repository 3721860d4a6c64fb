"""Granite's mixture of experts is like Mixtral, with factors on its embedding, branches and logits."""

from typing import Any

from qplug_fusion.language.attention import heads_of
from qplug_fusion.language.families.llama import attention_of, model_of, norm_of
from qplug_fusion.language.families.mixtral import experts_of
from qplug_fusion.language.parts import LanguageModel, Layer


def _layer(block: Any) -> Layer:
    moe, gain = block.block_sparse_moe, block.residual_multiplier
    return Layer(
        attention_of(block, heads_of(block.self_attn), addend_gain=gain),
        experts_of(norm_of(block.post_attention_layernorm), moe.router, moe.experts, gain=gain),
    )


def describe(model: Any) -> LanguageModel:
    factor = model.get_decoder().embedding_multiplier
    return model_of(model, _layer, embedding_scale=factor, logit_divisor=model.config.logits_scaling)
