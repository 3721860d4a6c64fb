"""Tiny language models of each family that the decode loop knows, and a way to run that loop on a CPU."""

import torch
import transformers

from qplug_fusion.language import family
from qplug_kernels.decoder import attention, delta_rule, reference, rows
from qplug_kernels.experts import runner
from qplug_kernels.experts.reference import ReferenceExperts

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED | {"head_dim": 48, "query_pre_attn_scalar": 40}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.1,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
GEMMA4 = MIXED | {
    "head_dim": 32,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 16,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
LONG = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "partial_rotary_factor": 0.5}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def scaled(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 scaling": ("Llama", scaled("llama3", **LLAMA3) | {"tie_word_embeddings": True}),
    "dynamic scaling": ("Llama", scaled("dynamic", factor=4.0) | {"max_position_embeddings": 20}),
    "mistral": ("Mistral", {"sliding_window": 7}),
    "qwen2": ("Qwen2", MIXED | {"use_sliding_window": True}),
    "yarn scaling": ("Qwen2", scaled("yarn", factor=4.0, original_max_position_embeddings=8192)),
    "qwen3": ("Qwen3", {"head_dim": 64}),
    "phi3": (
        "Phi3",
        scaled("longrope", **LONG) | {"original_max_position_embeddings": 512, "sliding_window": 9},
    ),
    "gemma3": ("Gemma3Text", GEMMA | {"final_logit_softcapping": 3.0}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "sliding_window": 18}),
    "qwen3 experts": ("Qwen3Moe", EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "granite": ("GraniteMoe", GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3}),
    "gpt-oss": ("GptOss", MIXED | {"num_local_experts": 8, "head_dim": 32}),
    "qwen3.5": ("Qwen3_5Text", HYBRID),
    "qwen3.5 experts": ("Qwen3_5MoeText", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "wider shared expert": ("Qwen3_5MoeText", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 96}),
    "gemma4": ("Gemma4Text", GEMMA4 | {"global_head_dim": 512, "final_logit_softcapping": 3.0}),
    "gemma4 experts": ("Gemma4Text", GEMMA4 | GEMMA4_EXPERTS),
}


def language_model(kind, device="cpu", dtype=torch.float32, **changes):
    name, own = FAMILIES.get(kind, (kind, {}))
    config = getattr(transformers, f"{name}Config")(**SIZES | own | changes)
    return varied(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)).to(device)


def varied(model):
    """Fresh norms and biases are all alike, which would hide a mix-up of them."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("_proj_bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            # Fresh ones forget all within a token or two.
            tensor -= 4
        if name.endswith("q_norm.weight") and "gemma4" in type(model).__module__:
            # Its attention has no scale of its own, and would turn on the last bit of a key.
            tensor /= len(tensor) ** 0.5
    return model.eval()


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, SIZES["vocab_size"], mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def decode_with_references(monkeypatch):
    for module, names in ((rows, ("rms_norm", "apply_gate")), (attention, ("store_prompt", "attend"))):
        for name in names:
            monkeypatch.setattr(module, name, getattr(reference, name))
    monkeypatch.setattr(family, "_wrong_place", lambda model: None)
    monkeypatch.setattr(delta_rule, "apply_delta_rule", reference.apply_delta_rule)
    monkeypatch.setattr(runner, "GroupedExperts", ReferenceExperts)
