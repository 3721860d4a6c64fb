"""gpt-oss."""

from __future__ import annotations

from typing import Any

from qplug_export.gguf.description import (
    BLOCK,
    Architecture,
    Header,
    Places,
    layer_types,
    period_of,
    routed,
)
from qplug_export.gguf.rotary import is_held


class GptOss(Architecture):
    name = "gpt-oss"
    classes = ("GptOssForCausalLM",)
    sizes = Architecture.sizes | {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
        "attention.sliding_window": "sliding_window",
    }

    def places(self) -> Places:
        return super().places() | {
            BLOCK + "self_attn.sinks": "blk.{}.attn_sinks.weight",
            BLOCK + "post_attention_layernorm": "blk.{}.post_attention_norm",
            **routed("mlp.router", "mlp.experts", self.config.intermediate_size, is_interleaved=True),
        }

    def metadata(self) -> dict[str, Any]:
        period = period_of(self.config.layer_types, "sliding_attention")
        return super().metadata() | {"attention.sliding_window_pattern": period}

    def obstacles(self) -> dict[str, Any]:
        return super().obstacles() | {
            "biases": False,
            "attention without biases": not self.config.attention_bias,
            "a head that is tied to the embedding": self.config.tie_word_embeddings,
            "this order of sliding and full layers": not period_of(
                self.config.layer_types, "sliding_attention"
            ),
        }

    def holds_rotary_scaling(self) -> bool:
        return is_held({**self.rope, "truncate": True})

    def remarks(self) -> list[str]:
        difference = (
            "llama.cpp rounds the ends of YaRN's ramp to whole frequencies, and transformers does not"
        )
        return [] if self.rope.get("truncate", True) else [difference]

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        settings = super().settings(header)
        if settings["rope_parameters"]["rope_type"] == "yarn":
            # No key says so, but the models were trained that way.
            settings["rope_parameters"]["truncate"] = False
        period = header.metadata.get("attention.sliding_window_pattern", 2)
        return settings | {
            "layer_types": layer_types(settings["num_hidden_layers"], period, "sliding_attention")
        }
