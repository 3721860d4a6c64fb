"""Mixtral, which llama.cpp runs as a Llama with experts."""

from __future__ import annotations

from qplug_export.gguf.architectures.llama import Llama
from qplug_export.gguf.description import (
    Places,
    routed,
)


class Mixtral(Llama):
    classes = ("MixtralForCausalLM",)
    sizes = Llama.sizes | {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}

    def places(self) -> Places:
        return super().places() | routed("mlp.gate", "mlp.experts", self.config.intermediate_size)
