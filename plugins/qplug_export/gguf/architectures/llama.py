"""Llama and Mistral."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

from torch import Tensor

from qplug_export.gguf.description import (
    BLOCK,
    SCALED_ATTENTION,
    Architecture,
    Header,
    Places,
)
from qplug_export.gguf.places import (
    Place,
    paired,
)
from qplug_export.gguf.rotary import frequencies, llama3_scaling


class Llama(Architecture):
    name = "llama"
    scales_feed_forward = True
    classes: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "MistralForCausalLM")

    def places(self) -> Places:
        heads = {"q": self.config.num_attention_heads, "k": self.config.num_key_value_heads}
        return super().places() | {
            BLOCK + f"self_attn.{role}_proj": Place(
                f"blk.{{}}.attn_{role}", paired(count, self.head_size, self.head_size)
            )
            for role, count in heads.items()
        }

    def constants(self) -> dict[str, Tensor]:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if self.rope["rope_type"] != "llama3":
            return {}
        unscaled = frequencies(self.rope["rope_theta"], self.head_size)
        return {"rope_freqs.weight": unscaled / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]}

    def obstacles(self) -> dict[str, Any]:
        return super().obstacles() | {"biases": False}

    def scaled(self) -> Collection[str]:
        # llama.cpp would scale the feed-forward biases too.
        return SCALED_ATTENTION if getattr(self.config, "mlp_bias", False) else super().scaled()

    def holds_rotary_scaling(self) -> bool:
        return self.rope["rope_type"] == "llama3" or super().holds_rotary_scaling()

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        settings = super().settings(header)
        if header.rope_freqs is not None:
            rope = settings["rope_parameters"]
            rope |= llama3_scaling(rope["rope_theta"], header.rope_freqs)
        return settings | {
            "attention_bias": "blk.0.attn_q.bias" in header.names,
            "mlp_bias": "blk.0.ffn_up.bias" in header.names,
        }
