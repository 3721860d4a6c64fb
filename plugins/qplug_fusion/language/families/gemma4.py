"""Gemma 4 has norms as Gemma 3 does, a factor on each layer's output, and perhaps experts beside its MLP."""

from typing import Any

from qplug_fusion.language.attention import Attention, heads_of
from qplug_fusion.language.experts import ExpertsBesideMlp, RoutedExperts
from qplug_fusion.language.families.llama import epsilon_of, mlp_of, model_of, norm_of
from qplug_fusion.language.parts import FeedForward, LanguageModel, Layer, Unsupported
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.terms import Pending, RmsNorm
from qplug_kernels.experts.terms import RouterRule


def _attention(block: Any) -> Attention:
    own = block.self_attn
    heads = heads_of(
        own, own.sliding_window, (norm_of(own.q_norm), norm_of(own.k_norm)), normalizes_values=True
    )
    layers = [own.q_proj, own.k_proj] if own.v_proj is None else [own.q_proj, own.k_proj, own.v_proj]
    output = Writing(own.o_proj, after=norm_of(block.post_attention_layernorm))
    return Attention(Reading(norm_of(block.input_layernorm), layers), heads, output, own.layer_type)


def _feed_forward(block: Any) -> FeedForward:
    after, gain = norm_of(block.post_feedforward_layernorm), block.layer_scalar
    mlp = mlp_of(norm_of(block.pre_feedforward_layernorm), block.mlp, after=after, gain=gain)
    if not block.enable_moe_block:
        return mlp
    router, scales = block.router, block.router.per_expert_scale.detach()
    # The router has no bias, so the factor on its input can stand on its logits.
    rule = RouterRule(router.config.top_k_experts, logit_scale=router.scalar_root_size, expert_scales=scales)
    logits = Reading(RmsNorm(router.scale.detach(), epsilon_of(router.norm)), [router.proj])
    experts = RoutedExperts(logits, rule, norm_of(block.pre_feedforward_layernorm_2), block.experts)
    norms = norm_of(block.post_feedforward_layernorm_1), norm_of(block.post_feedforward_layernorm_2)
    return ExpertsBesideMlp(mlp, experts, Pending((), after, gain=gain, norms=norms))


def describe(model: Any) -> LanguageModel:
    config = model.config.get_text_config()
    if config.hidden_size_per_layer_input or config.num_kv_shared_layers:
        raise Unsupported("it has an embedding for each layer, or layers that share their keys")
    cap = config.final_logit_softcapping
    return model_of(
        model, lambda block: Layer(_attention(block), _feed_forward(block)), norm_of, logit_cap=cap
    )
