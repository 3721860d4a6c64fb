"""Granite, a Llama with four multipliers."""

from __future__ import annotations

from typing import ClassVar

from qplug_export.gguf.architectures.llama import Llama


class Granite(Llama):
    name = "granite"
    scales_feed_forward = False
    classes: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)
    factors = Llama.factors | {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
