"""Qwen3.5's mixture of experts has routed experts and a shared one in every layer."""

from typing import Any

from qplug_fusion.language.experts import RoutedExperts, linear_of
from qplug_fusion.language.families.gemma3 import norm_of
from qplug_fusion.language.families.llama import mlp_of, model_of
from qplug_fusion.language.families.qwen3_5 import angles, mixer_of
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading
from qplug_kernels.experts.terms import RouterRule


def _layer(block: Any) -> Layer:
    mlp, norm = block.mlp, norm_of(block.post_attention_layernorm)
    router, shared = (
        Reading(norm, [linear_of(mlp.gate), mlp.shared_expert_gate]),
        mlp_of(norm, mlp.shared_expert),
    )
    return Layer(
        mixer_of(block), RoutedExperts(router, RouterRule(mlp.gate.top_k), norm, mlp.experts, shared)
    )


def describe(model: Any) -> LanguageModel:
    return model_of(model, _layer, norm_of, angles=angles)
