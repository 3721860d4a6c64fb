"""Qwen3.5 has Gated DeltaNet in most layers, and attention with a gate on its output in the others."""

from typing import Any

from torch import Tensor

from qplug_fusion.language.attention import Attention, heads_of
from qplug_fusion.language.delta_net import DeltaNet
from qplug_fusion.language.families import llama
from qplug_fusion.language.families.gemma3 import norm_of
from qplug_fusion.language.parts import LanguageModel, Layer, Mixer, Unsupported
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.terms import DeltaRule


def mixer_of(block: Any) -> Mixer:
    norm = norm_of(block.input_layernorm)
    if hasattr(block, "self_attn"):
        own = block.self_attn
        heads = heads_of(own, None, (norm_of(own.q_norm), norm_of(own.k_norm)), is_gated=True)
        return Attention(Reading(norm, [own.q_proj, own.k_proj, own.v_proj]), heads, Writing(own.o_proj))
    own = block.linear_attn
    if {own.activation, getattr(own.norm, "activation", "silu")} - {"silu", "swish"}:
        raise Unsupported("its linear attention has another activation than SiLU")
    sizes = (own.num_k_heads, own.num_v_heads, own.head_k_dim, own.head_v_dim)
    tensors = (own.conv1d.weight.detach()[:, 0], own.A_log.detach(), own.dt_bias.detach())
    inputs = Reading(norm, [own.in_proj_qkv, own.in_proj_z, own.in_proj_b, own.in_proj_a])
    return DeltaNet(inputs, DeltaRule(*sizes, *tensors, llama.norm_of(own.norm)), Writing(own.out_proj))


def angles(rotary: Any, like: Tensor, positions: Tensor) -> list[Tensor]:
    """Its positions have three axes for the sake of images, and a text is at the same place on each."""
    return list(rotary(like, positions.expand(3, -1, -1)))


def _layer(block: Any) -> Layer:
    return Layer(mixer_of(block), llama.mlp_of(norm_of(block.post_attention_layernorm), block.mlp))


def describe(model: Any) -> LanguageModel:
    return llama.model_of(model, _layer, norm_of, angles=angles)
