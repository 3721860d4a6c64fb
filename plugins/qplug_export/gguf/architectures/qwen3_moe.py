"""Qwen3-MoE."""

from __future__ import annotations

from typing import Any

from qplug_export.gguf.description import (
    Architecture,
    Header,
    Places,
    routed,
)


class Qwen3Moe(Architecture):
    name = "qwen3moe"
    scales_feed_forward = True
    classes = ("Qwen3MoeForCausalLM",)
    sizes = Architecture.sizes | {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }

    def places(self) -> Places:
        return super().places() | routed("mlp.gate", "mlp.experts", self.config.moe_intermediate_size)

    def obstacles(self) -> dict[str, Any]:
        return super().obstacles() | {
            "routing weights that do not add up to 1 (norm_topk_prob)": not self.config.norm_topk_prob,
            "blocks without experts": self.config.mlp_only_layers or self.config.decoder_sparse_step != 1,
        }

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        return super().settings(header) | {"norm_topk_prob": True}
