"""Qwen3.5 with experts."""

from __future__ import annotations

from qplug_export.gguf.architectures.qwen3_5 import Qwen35
from qplug_export.gguf.description import (
    BLOCK,
    Places,
    gated,
    routed,
)
from qplug_export.gguf.places import (
    Place,
    Squeezed,
)


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    classes = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    sizes = {key: name for key, name in Qwen35.sizes.items() if key != "feed_forward_length"} | {
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }

    def places(self) -> Places:
        return super().places() | {
            **routed("mlp.gate", "mlp.experts", self.config.moe_intermediate_size),
            **gated("mlp.shared_expert", "_shexp"),
            BLOCK + "mlp.shared_expert_gate": Place("blk.{}.ffn_gate_inp_shexp", steps=(Squeezed(0),)),
        }
