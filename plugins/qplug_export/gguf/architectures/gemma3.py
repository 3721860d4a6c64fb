"""Gemma 3."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from qplug_export.gguf.description import (
    BLOCK,
    Architecture,
    Header,
    Places,
    Projector,
    layer_types,
    offset_norms,
    period_of,
)
from qplug_export.gguf.places import (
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


class Gemma3Vision(Projector):
    kind = "gemma3"
    modules = ("model.vision_tower", "model.multi_modal_projector")
    sizes = Projector.sizes | {"vision.image_size": "image_size"}
    factors: ClassVar[dict[str, str]] = {"vision.attention.layer_norm_epsilon": "layer_norm_eps"}

    def places(self) -> Places:
        block = {
            "layer_norm1": "ln1",
            **{f"self_attn.{role}_proj": f"attn_{role}" for role in ("q", "k", "v", "out")},
            "layer_norm2": "ln2",
            "mlp.fc1": "ffn_up",
            "mlp.fc2": "ffn_down",
        }
        tower, joint = (f"{name}." for name in self.modules)
        return {
            tower + "embeddings.patch_embedding": Place("v.patch_embd", is_wide=True),
            tower + "embeddings.position_embedding": Place("v.position_embd", is_wide=True),
            **{f"{tower}encoder.layers.{{}}.{own}": f"v.blk.{{}}.{name}" for own, name in block.items()},
            tower + "post_layernorm": "v.post_ln",
            joint + "mm_soft_emb_norm": Place("mm.soft_emb_norm", steps=(OnePlus(),)),
            joint + "mm_input_projection_weight": Place("mm.input_projection.weight", is_wide=True),
        }

    def metadata(self) -> dict[str, Any]:
        patches = self.config.image_size // self.config.patch_size
        pooled = patches // math.isqrt(self.whole.mm_tokens_per_image)
        return super().metadata() | {"vision.projector.scale_factor": pooled}

    def obstacles(self) -> dict[str, Any]:
        return {
            f"the activation {self.config.hidden_act}": self.config.hidden_act != "gelu_pytorch_tanh",
            "a cap on the logits, which this class ignores,": self.whole.text_config.final_logit_softcapping,
        }


class Gemma3(Gemma):
    name = "gemma3"
    classes = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    projector = Gemma3Vision
    unused_modules = ("model.vision_tower.head",)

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
