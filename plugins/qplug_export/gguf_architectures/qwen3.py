"""Qwen3."""

from __future__ import annotations

from qplug_export.gguf_description import (
    Architecture,
)


class Qwen3(Architecture):
    name = "qwen3"
    classes = ("Qwen3ForCausalLM",)
