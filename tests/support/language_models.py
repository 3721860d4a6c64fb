"""Tiny language models of each family that the decode loop knows, and a way to run that loop on a CPU."""

import torch
import transformers

from qplug_fusion.language import family
from qplug_kernels.decoder import attention, reference, rows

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
}


def language_model(kind, device="cpu", dtype=torch.float32, **changes):
    name, own = FAMILIES.get(kind, (kind, {}))
    config = getattr(transformers, f"{name}Config")(**SIZES | own | changes)
    return varied(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)).to(device)


def varied(model):
    """Fresh norms and biases are all alike, which would hide a mix-up of them."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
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
    monkeypatch.setattr(family, "_wrong_place", lambda model, like: None)
    monkeypatch.setattr("qplug.graphs.generation._capture", lambda step: step)
