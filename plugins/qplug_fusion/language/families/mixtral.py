"""Mixtral is Mistral with routed experts."""

from typing import Any

from qplug_fusion.language.attention import heads_of
from qplug_fusion.language.experts import RoutedExperts, linear_of
from qplug_fusion.language.families.llama import attention_of, model_of, norm_of
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading
from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.experts.terms import RouterRule


def experts_of(norm: RmsNorm, router: Any, experts: Any, **rule: Any) -> RoutedExperts:
    """The router and the experts read through one norm. `rule` has fields of `RouterRule`."""
    return RoutedExperts(Reading(norm, [linear_of(router)]), RouterRule(router.top_k, **rule), norm, experts)


def _layer(block: Any) -> Layer:
    heads = heads_of(block.self_attn, block.self_attn.config.sliding_window)
    norm = norm_of(block.post_attention_layernorm)
    return Layer(attention_of(block, heads), experts_of(norm, block.mlp.gate, block.mlp.experts))


def describe(model: Any) -> LanguageModel:
    return model_of(model, _layer)
