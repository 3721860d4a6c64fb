"""A language model's sizes and rotary embedding, as llama.cpp names them."""

from __future__ import annotations

from typing import Any

import gguf
import torch
from torch import Tensor

import qplug
from qplug_export import compressed_tensors_rules
from qplug_export.refusal import SAVE_INSTEAD, require_plain_transformer

_ARCHITECTURES = {
    "LlamaForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "MistralForCausalLM": gguf.MODEL_ARCH.LLAMA,
    "Qwen2ForCausalLM": gguf.MODEL_ARCH.QWEN2,
    "Qwen3ForCausalLM": gguf.MODEL_ARCH.QWEN3,
}
# llama.cpp has its own values for YaRN's other parameters.
_YARN_PARAMETERS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def architecture_of(model: Any) -> Any:
    require_plain_transformer("gguf", model)
    if (name := type(model).__name__) not in _ARCHITECTURES:
        raise unheld(model, f"qplug writes gguf for {', '.join(_ARCHITECTURES)}, and not for {name}")
    architecture, config = _ARCHITECTURES[name], model.config
    _require(model, config.hidden_act in ("silu", "swish"), f"the activation {config.hidden_act}")
    _require(model, getattr(config, "is_causal", True), "attention to later tokens")
    _require(model, architecture != gguf.MODEL_ARCH.QWEN3 or not config.attention_bias, "biases")
    # llama.cpp's Qwen2 needs heads that are as wide together as the model. Its Llama computes the same.
    is_square = head_size_of(model) * config.num_attention_heads == config.hidden_size
    return gguf.MODEL_ARCH.LLAMA if architecture == gguf.MODEL_ARCH.QWEN2 and not is_square else architecture


def unheld(model: Any, reason: str) -> qplug.UsageError:
    """Make a refusal that names compressed-tensors only if that format holds the model."""
    try:
        compressed_tensors_rules.check_architecture(model, {})
        variants = compressed_tensors_rules.RULES.variants(model)
    except qplug.UsageError:
        variants = []
    other = f"export to compressed-tensors, and quantize as {' or '.join(variants)}"
    return qplug.UsageError(f"{reason}; {other if variants else SAVE_INSTEAD}")


def add_architecture(writer: Any, model: Any) -> None:
    config, head_size = model.config, head_size_of(model)
    # These architectures have no sliding window there, and within its length they need none.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rotary_embedding(writer, model)


def head_size_of(model: Any) -> int:
    return int(model.model.layers[0].self_attn.head_dim)


def interleave_halves(rows: Tensor, head_size: int) -> Tensor:
    """Of [heads * head_size, ...]. transformers pairs a head's halves, and llama.cpp neighbouring rows."""
    return torch.unflatten(rows, 0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _add_rotary_embedding(writer: Any, model: Any) -> None:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, head_size = model.config.rope_parameters, head_size_of(model)
    kind = rope["rope_type"]
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    _require(model, rope.get("partial_rotary_factor", 1) == 1, "a partial rotary embedding")
    if kind == "llama3" and writer.arch == "llama":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        writer.add_tensor(
            "rope_freqs.weight", (unscaled / ROPE_INIT_FUNCTIONS[kind](model.config)[0]).numpy()
        )
    elif kind == "linear" or (kind == "yarn" and rope.keys() <= _YARN_PARAMETERS):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    else:
        _require(model, kind == "default", f"this {kind} rotary scaling")


def _require(model: Any, holds: bool, feature: str) -> None:
    if not holds:
        raise unheld(model, f"llama.cpp would not run {feature} in this architecture")
