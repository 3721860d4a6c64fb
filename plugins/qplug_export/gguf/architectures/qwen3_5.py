"""Qwen3.5, with its block for multi-token prediction and its vision tower."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, ClassVar

import torch

from qplug_export.gguf.description import (
    BLOCK,
    Architecture,
    Header,
    Places,
    Projector,
    drafting,
    head_size_in,
    layer_types,
    offset_norms,
    period_of,
)
from qplug_export.gguf.places import (
    NegativeExponential,
    Place,
    Squeezed,
    swapped,
)

_MIXER = BLOCK + "linear_attn."
_USUAL_SECTIONS = [11, 11, 10]
_DRAFT_PARTS = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head.norm",
}


class Qwen35Vision(Projector):
    kind = "qwen3vl_merger"
    modules = ("model.visual",)
    sizes = Projector.sizes | {
        "vision.block_count": "depth",
        "vision.spatial_merge_size": "spatial_merge_size",
    }

    def places(self) -> Places:
        block = {
            "norm1": "ln1",
            "attn.qkv": "attn_qkv",
            "attn.proj": "attn_out",
            "norm2": "ln2",
            "mlp.linear_fc1": "ffn_up",
            "mlp.linear_fc2": "ffn_down",
        }
        # The convolution over two frames becomes one for each.
        frames = tuple(
            Place(name, torch.tensor([frame]), axis=2, steps=(Squeezed(2),), is_wide=True)
            for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1"))
        )
        return {
            "model.visual.patch_embed.proj.weight": frames,
            "model.visual.patch_embed.proj.bias": "v.patch_embd.bias",
            "model.visual.pos_embed": Place("v.position_embd", is_wide=True),
            **{f"model.visual.blocks.{{}}.{own}": f"v.blk.{{}}.{name}" for own, name in block.items()},
            "model.visual.merger.norm": "v.post_ln",
            "model.visual.merger.linear_fc1": "mm.0",
            "model.visual.merger.linear_fc2": "mm.2",
        }

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "vision.image_size": math.isqrt(self.config.num_position_embeddings) * self.config.patch_size,
            "vision.attention.layer_norm_epsilon": 1e-6,
            "vision.is_deepstack_layers": [False] * self.config.depth,
        }

    def obstacles(self) -> dict[str, Any]:
        config = self.config
        return {
            f"the activation {config.hidden_act}": config.hidden_act != "gelu_pytorch_tanh",
            "these patches": (config.temporal_patch_size, config.spatial_merge_size, config.in_channels)
            != (2, 2, 3),
            "this rotary embedding of patches": config.rope_parameters["rope_theta"] != 10000,
        }


class Qwen35(Architecture):
    name = "qwen35"
    scales_feed_forward = True
    classes: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    projector = Qwen35Vision
    sizes = Architecture.sizes | {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }

    def places(self) -> Places:
        config = self.config
        keys, size = config.linear_num_key_heads, config.linear_value_head_dim
        # Neighbouring value heads share a key head in transformers. llama.cpp cycles through the key heads.
        heads, values = (swapped(keys, config.linear_num_value_heads // keys, each) for each in (1, size))
        mixed = torch.cat([torch.arange(2 * keys * size), 2 * keys * size + values])
        norms = {BLOCK + "post_attention_layernorm": "blk.{}.post_attention_norm"}
        return offset_norms(super().places() | norms | drafting()) | {
            _MIXER + "in_proj_qkv": Place("blk.{}.attn_qkv", mixed),
            _MIXER + "in_proj_z": Place("blk.{}.attn_gate", values),
            _MIXER + "in_proj_a": Place("blk.{}.ssm_alpha", heads),
            _MIXER + "in_proj_b": Place("blk.{}.ssm_beta", heads),
            _MIXER + "conv1d": Place("blk.{}.ssm_conv1d", mixed, steps=(Squeezed(1),), is_wide=True),
            _MIXER + "A_log": Place("blk.{}.ssm_a", heads, steps=(NegativeExponential(),)),
            _MIXER + "dt_bias": Place("blk.{}.ssm_dt.bias", heads),
            _MIXER + "norm": "blk.{}.ssm_norm",
            _MIXER + "out_proj": Place("blk.{}.ssm_out", values, axis=1),
        }

    def metadata(self) -> dict[str, Any]:
        config = self.config
        return super().metadata() | {
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "full_attention_interval": period_of(config.layer_types, "linear_attention"),
            "rope.dimension_count": int(self.head_size * self.rope.get("partial_rotary_factor", 1)),
            "rope.dimension_sections": [*self.rope.get("mrope_section", _USUAL_SECTIONS), 0],
        }

    def obstacles(self) -> dict[str, Any]:
        config = self.config
        return super().obstacles() | {
            "a partial rotary embedding": False,
            "linear attention with keys and values of two sizes": config.linear_key_head_dim
            != config.linear_value_head_dim,
            "this order of linear and full layers": not period_of(config.layer_types, "linear_attention"),
        }

    def scaled(self) -> Collection[str]:
        return [*super().scaled(), "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"]

    def draft_key(self, key: str) -> str | None:
        block = BLOCK.format(self.config.num_hidden_layers)
        if key in _DRAFT_PARTS:
            return f"{block}{_DRAFT_PARTS[key]}.weight"
        return key.replace("mtp.layers.0.", block) if key.startswith("mtp.layers.0.") else None

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        metadata, settings = header.metadata, super().settings(header)
        share = metadata["rope.dimension_count"] / head_size_in(header)
        sections = list(metadata["rope.dimension_sections"][:3])
        settings["rope_parameters"] |= {"partial_rotary_factor": share, "mrope_section": sections}
        period = metadata.get("full_attention_interval", 4)
        return settings | {
            "partial_rotary_factor": share,
            "linear_value_head_dim": metadata["ssm.state_size"],
            "layer_types": layer_types(settings["num_hidden_layers"], period, "linear_attention"),
        }
