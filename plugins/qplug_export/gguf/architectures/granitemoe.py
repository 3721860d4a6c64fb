"""Granite with experts."""

from __future__ import annotations

from qplug_export.gguf.architectures.granite import Granite
from qplug_export.gguf.description import (
    Places,
    routed,
)


class GraniteMoe(Granite):
    name = "granitemoe"
    classes = ("GraniteMoeForCausalLM",)
    sizes = Granite.sizes | {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}

    def places(self) -> Places:
        width = self.config.intermediate_size
        return super().places() | routed("block_sparse_moe.router", "block_sparse_moe.experts", width)
