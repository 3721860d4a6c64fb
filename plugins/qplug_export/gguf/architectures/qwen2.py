"""Qwen2 and Qwen2.5."""

from __future__ import annotations

from typing import Any

from qplug_export.gguf.architectures.llama import Llama
from qplug_export.gguf.description import (
    Architecture,
)


class Qwen2(Architecture):
    name = "qwen2"
    classes = ("Qwen2ForCausalLM",)

    @classmethod
    def of(cls, config: Any) -> Architecture:
        # llama.cpp's Qwen2 needs heads that are as wide together as the model. Its Llama computes the same.
        is_square = cls(config).head_size * config.num_attention_heads == config.hidden_size
        return cls(config) if is_square else Llama(config)
