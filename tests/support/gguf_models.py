"""A small random model of each architecture that GGUF holds, with no parameter at its initial value."""

import copy

import exports
import torch
import transformers
from llama_cpp_programs import their_logits

import qplug

_SIZES = {
    "vocab_size": exports.VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = {
    "embedding_multiplier": 3,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "tie_word_embeddings": True,
}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0}
_QWEN35 = {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]},
}
_ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
}
_GEMMA4 = _ALTERNATING | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
_SIGMOID = _ROUTED | {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_LATENT = _SIGMOID | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
}
# Each has the start of its class's name, and its settings.
FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3}),
    "mistral": ("Mistral", {"sliding_window": 256, "head_dim": 64}),
    "mixtral": ("Mixtral", _MIXTRAL),
    "qwen2": ("Qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("Qwen3", {"head_dim": 64}),
    "qwen3_moe": ("Qwen3Moe", _ROUTED | {"num_experts": 4, "norm_topk_prob": True}),
    "qwen3_5": ("Qwen3_5", _QWEN35),
    "qwen3_5_moe": (
        "Qwen3_5Moe",
        _QWEN35 | _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    ),
    "granite": ("Granite", _GRANITE),
    "granitemoe": ("GraniteMoe", _GRANITE | _MIXTRAL),
    "gpt_oss": ("GptOss", _ALTERNATING | _MIXTRAL | {"rope_parameters": _YARN}),
    "gemma3": ("Gemma3", _ALTERNATING | {"query_pre_attn_scalar": 20, "rope_parameters": _GEMMA3_ROPE}),
    "gemma4": (
        "Gemma4",
        _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 5.0},
    ),
    "gemma4 with experts": (
        "Gemma4",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gemma4 with per-layer embeddings": (
        "Gemma4",
        _GEMMA4
        | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": exports.VOCABULARY}
        | {"num_hidden_layers": 4, "layer_types": _ALTERNATING["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "deepseek_v3": (
        "DeepseekV3",
        _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek_v3 with plain queries": (
        "DeepseekV3",
        _LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "topk_group": 4},
    ),
    "glm4_moe": ("Glm4Moe", _SIGMOID | {"head_dim": 64, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("Glm4MoeLite", _LATENT | {"n_shared_experts": 2}),
}


def exported(model, folder, variant, **companions):
    companions = {"tokenizer": exports.tokenizer(exports.LLAMA3_WORDS)} | companions
    qplug.quantize(model, variant)
    return qplug.export(model, folder, "gguf", companions=companions)


@torch.no_grad()
def errors(model, path):
    """Give the relative error of each token's logits in llama.cpp."""
    tokens, theirs = their_logits(path, exports.TEXT[:180])
    ours = model(tokens[None]).logits[0]
    return (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)


def gguf_model(family, vision=None, **changes):
    """`vision` has the arguments of the vision-language class's configuration."""
    prefix, settings = FAMILIES[family]
    kind = getattr(transformers, f"{prefix}ForCausalLM")
    config = kind.config_class(**copy.deepcopy(_SIZES | settings | changes))
    if vision is not None:
        kind = getattr(transformers, f"{prefix}ForConditionalGeneration")
        config = kind.config_class(text_config=config, **copy.deepcopy(vision))
    torch.manual_seed(0)
    model = kind(config).eval()
    for tensor in model.state_dict().values():
        if tensor.ndim > 1:
            tensor.normal_(std=0.08)
        elif tensor.ndim:
            tensor += 0.25 * torch.randn_like(tensor)
        # As in a published checkpoint, so that a 16-bit file holds these very weights.
        tensor.copy_(tensor.bfloat16())
    return model
