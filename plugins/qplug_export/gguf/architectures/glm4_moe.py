"""GLM-4.5 and its successors with plain attention."""

from __future__ import annotations

from typing import Any

from qplug_export.gguf.architectures.deepseek_v3 import SigmoidRouted
from qplug_export.gguf.description import (
    BLOCK,
    Header,
    Places,
    drafting,
    head_size_in,
)


class Glm4Moe(SigmoidRouted):
    name = "glm4moe"
    classes = ("Glm4MoeForCausalLM",)

    def places(self) -> Places:
        return (
            super().places() | drafting() | {BLOCK + "post_attention_layernorm": "blk.{}.post_attention_norm"}
        )

    def metadata(self) -> dict[str, Any]:
        rotary = int(self.head_size * self.rope.get("partial_rotary_factor", 1))
        return super().metadata() | {"rope.dimension_count": rotary}

    def obstacles(self) -> dict[str, Any]:
        return super().obstacles() | {"biases": False, "a partial rotary embedding": False}

    def draft_key(self, key: str) -> str | None:
        return key if key.startswith(BLOCK.format(self.config.num_hidden_layers)) else None

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        return super().settings(header) | {
            "partial_rotary_factor": header.metadata["rope.dimension_count"] / head_size_in(header),
            "attention_bias": "blk.0.attn_q.bias" in header.names,
            "use_qk_norm": "blk.0.attn_q_norm.weight" in header.names,
        }
