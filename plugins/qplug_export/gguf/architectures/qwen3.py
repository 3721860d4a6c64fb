"""Qwen3."""

from __future__ import annotations

from qplug_export.gguf.description import (
    Architecture,
)


class Qwen3(Architecture):
    name = "qwen3"
    scales_feed_forward = True
    classes = ("Qwen3ForCausalLM",)
