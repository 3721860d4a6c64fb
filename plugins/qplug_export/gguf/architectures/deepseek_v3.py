"""DeepSeek-V3, and GLM's models with latent attention."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from qplug_export.gguf.description import (
    BLOCK,
    Architecture,
    Header,
    Places,
    gated,
    routed,
)
from qplug_export.gguf.places import (
    ByHead,
    Place,
    Transposed,
    paired,
)
from qplug_export.gguf.rotary import is_held

_ATTENTION = BLOCK + "self_attn."
# llama.cpp's number for a router whose scores are sigmoids.
_SIGMOID = 2


class SigmoidRouted(Architecture):
    """What DeepSeek-V3 and GLM share: a few dense blocks, and then experts with a shared one."""

    sizes = Architecture.sizes | {
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_count": "n_shared_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    factors = Architecture.factors | {"expert_weights_scale": "routed_scaling_factor"}

    @property
    def dense_blocks(self) -> int:
        return int(self.config.first_k_dense_replace)

    def places(self) -> Places:
        return super().places() | {
            **routed("mlp.gate", "mlp.experts", self.config.moe_intermediate_size),
            **gated("mlp.shared_experts", "_shexp"),
            BLOCK + "mlp.gate.e_score_correction_bias": "blk.{}.exp_probs_b.bias",
        }

    def metadata(self) -> dict[str, Any]:
        config = self.config
        # To pick all groups is to have none, which is how llama.cpp must be told.
        groups = (config.n_group, config.topk_group) if config.topk_group < config.n_group else (1, 1)
        return super().metadata() | {
            "leading_dense_block_count": self.dense_blocks,
            "expert_group_count": groups[0],
            "expert_group_used_count": groups[1],
            "expert_weights_norm": bool(config.norm_topk_prob),
            "expert_gating_func": _SIGMOID,
        }

    def obstacles(self) -> dict[str, Any]:
        return super().obstacles() | {"experts without a shared one": not self.config.n_shared_experts}

    @classmethod
    def reads(cls, name: str, header: Header) -> bool:
        # DeepSeek-V2 has the same name there, and routes by a softmax.
        has_biases = any(each.endswith("exp_probs_b.bias") for each in header.names)
        return (
            name == cls.name and header.metadata.get("expert_gating_func", _SIGMOID * has_biases) == _SIGMOID
        )

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        metadata = header.metadata
        return (
            {"routed_scaling_factor": 1.0}
            | super().settings(header)
            | {
                "first_k_dense_replace": metadata.get("leading_dense_block_count", 0),
                "n_group": metadata.get("expert_group_count") or 1,
                "topk_group": metadata.get("expert_group_used_count") or 1,
                "norm_topk_prob": metadata.get("expert_weights_norm", False),
            }
        )


class DeepseekV3(SigmoidRouted):
    name = "deepseek2"
    classes = ("DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM")
    sizes = SigmoidRouted.sizes | {"attention.kv_lora_rank": "kv_lora_rank"}

    @property
    def dense_blocks(self) -> int:
        types = getattr(self.config, "mlp_layer_types", None)
        return types.count("dense") if types else super().dense_blocks

    def places(self) -> Places:
        config = self.config
        heads, plain, rotary = config.num_attention_heads, config.qk_nope_head_dim, config.qk_rope_head_dim
        halves = 0 if config.rope_interleave else rotary
        queries = paired(heads, plain + rotary, halves)
        keys, values = (
            torch.arange(heads * (plain + config.v_head_dim)).view(heads, -1).tensor_split([plain], 1)
        )
        return super().places() | {
            _ATTENTION + "q_proj": Place("blk.{}.attn_q", queries),
            _ATTENTION + "q_a_proj": "blk.{}.attn_q_a",
            _ATTENTION + "q_a_layernorm": "blk.{}.attn_q_a_norm",
            _ATTENTION + "q_b_proj": Place("blk.{}.attn_q_b", queries),
            _ATTENTION + "kv_a_proj_with_mqa": Place(
                "blk.{}.attn_kv_a_mqa", paired(1, config.kv_lora_rank + rotary, halves)
            ),
            _ATTENTION + "kv_a_layernorm": "blk.{}.attn_kv_a_norm",
            # llama.cpp caches the latent alone, so it multiplies the queries by the keys' weight, transposed.
            _ATTENTION + "kv_b_proj": (
                Place("blk.{}.attn_k_b", keys.flatten(), steps=(ByHead(heads), Transposed())),
                Place("blk.{}.attn_v_b", values.flatten(), steps=(ByHead(heads),)),
            ),
        }

    def metadata(self) -> dict[str, Any]:
        config = self.config
        metadata = super().metadata() | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim,
        }
        if self.rope["rope_type"] == "yarn":
            metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * self.rope["mscale_all_dim"]
        return metadata

    def obstacles(self) -> dict[str, Any]:
        config = self.config
        types = getattr(config, "mlp_layer_types", None) or []
        return super().obstacles() | {
            "dense blocks after ones with experts": "dense" in types[self.dense_blocks :],
            "heads that share their keys": config.num_key_value_heads != config.num_attention_heads,
            # By these sizes llama.cpp knows the small models, whose queries have no latent.
            "latent queries at this depth": config.q_lora_rank
            and (
                config.num_hidden_layers in (26, 27)
                or (config.num_hidden_layers, config.vocab_size) == (48, 128256)
            ),
        }

    def leaves_out(self, key: str) -> bool:
        """llama.cpp has no block for multi-token prediction here."""
        return key.startswith(BLOCK.format(self.config.num_hidden_layers))

    def scaled(self) -> Collection[str]:
        return ["attn_output"]

    def holds_rotary_scaling(self) -> bool:
        rope = self.rope
        if rope["rope_type"] != "yarn":
            return bool(rope["rope_type"] == "default")
        has_one_mscale = bool(rope.get("mscale")) and rope["mscale"] == rope.get("mscale_all_dim")
        return has_one_mscale and is_held({**rope, "mscale": None, "mscale_all_dim": None})

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        metadata, settings = header.metadata, super().settings(header)
        rotary = metadata["rope.dimension_count"]
        if multiplier := metadata.get("rope.scaling.yarn_log_multiplier"):
            settings["rope_parameters"] |= dict.fromkeys(
                ("mscale", "mscale_all_dim"), round(10 * multiplier, 6)
            )
        return settings | {
            "num_key_value_heads": settings["num_attention_heads"],
            "q_lora_rank": metadata.get("attention.q_lora_rank") or None,
            "head_dim": rotary,
            "qk_rope_head_dim": rotary,
            "qk_nope_head_dim": metadata["attention.key_length_mla"] - rotary,
            "v_head_dim": metadata["attention.value_length_mla"],
        }
