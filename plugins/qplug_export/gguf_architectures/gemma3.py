"""Gemma 3."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from qplug_export.gguf_description import (
    BLOCK,
    Architecture,
    Header,
    Places,
    layer_types,
    offset_norms,
    period_of,
)
from qplug_export.gguf_places import (
    OnePlus,
    Place,
)

# llama.cpp takes a model of this depth for the 27B one, whose attention has another scale.
_DEPTH_OF_27B = 62


class Gemma(Architecture):
    """What Gemma 3 and Gemma 4 share."""

    sizes = Architecture.sizes | {"attention.sliding_window": "sliding_window"}

    def places(self) -> Places:
        return super().places() | {
            BLOCK + "post_attention_layernorm": "blk.{}.post_attention_norm",
            BLOCK + "pre_feedforward_layernorm": "blk.{}.ffn_norm",
            BLOCK + "post_feedforward_layernorm": "blk.{}.post_ffw_norm",
        }

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "rope.freq_base_swa": float(self.config.rope_parameters["sliding_attention"]["rope_theta"]),
            "final_logit_softcapping": float(self.config.final_logit_softcapping or 0),
        }

    def obstacles(self) -> dict[str, Any]:
        activation, sliding = self.config.hidden_activation, self.config.rope_parameters["sliding_attention"]
        return super().obstacles() | {
            f"the activation {activation}": activation != "gelu_pytorch_tanh",
            "attention to later tokens": self.config.use_bidirectional_attention in (True, "all"),
            "rotary scaling in sliding layers": sliding["rope_type"] != "default",
        }

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        settings = super().settings(header)
        sliding = {"rope_type": "default", "rope_theta": header.metadata.get("rope.freq_base_swa", 10000.0)}
        return settings | {
            "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": sliding},
            "final_logit_softcapping": header.metadata.get("final_logit_softcapping") or None,
        }


class Gemma3(Gemma):
    name = "gemma3"
    classes = ("Gemma3ForCausalLM",)

    def places(self) -> Places:
        # llama.cpp has no key for attention's scale, so the queries' norm makes up the difference.
        factor = math.sqrt(_assumed_scalar(vars(self.config)) / self.config.query_pre_attn_scalar)
        query_norm = Place("blk.{}.attn_q_norm", steps=(OnePlus(factor),))
        return offset_norms(super().places()) | {BLOCK + "self_attn.q_norm": query_norm}

    def metadata(self) -> dict[str, Any]:
        period = period_of(self.config.layer_types, "sliding_attention")
        return super().metadata() | {"attention.sliding_window_pattern": period}

    def obstacles(self) -> dict[str, Any]:
        is_regular = period_of(self.config.layer_types, "sliding_attention")
        return super().obstacles() | {"this order of sliding and full layers": not is_regular}

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        settings = super().settings(header)
        has_window = header.metadata.get("attention.sliding_window")
        period = header.metadata.get("attention.sliding_window_pattern", 6) if has_window else 1
        return settings | {
            "layer_types": layer_types(settings["num_hidden_layers"], period, "sliding_attention"),
            "query_pre_attn_scalar": _assumed_scalar(settings),
        }


def _assumed_scalar(settings: Mapping[str, Any]) -> int:
    is_27b = settings["num_hidden_layers"] == _DEPTH_OF_27B
    return int(settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"])
