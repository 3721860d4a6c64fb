"""Tiny models of the families whose weights are not all in plain linear layers."""

import pytest
import torch
import transformers
from language_models import SIZES, language_model, varied

TOKENS = torch.arange(2, 26).view(2, 12)
_SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_experts_per_tok": 2}
_LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
_GROUPS = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
EXPERTS = {
    "Mixtral": {"num_local_experts": 4, "sliding_window": None},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 32, "tie_word_embeddings": True},
    "Qwen2Moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "DeepseekV3": {"n_routed_experts": 4, "moe_intermediate_size": 32, **_LATENT, **_GROUPS},
    "GptOss": {"num_local_experts": 4, "head_dim": 16},
    "Llama4Text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 64},
    # It has a norm after each expert, and only newer transformers has it.
    "Ergo": {"num_experts": 8, "moe_intermediate_size": 32, "shared_intermediate_size": 32}
    | {"first_dense_intermediate_size": 64},
}


def todays_model(family, **changes):
    if family == "Falcon":
        sizes = {name: SIZES[name] for name in ("vocab_size", "num_hidden_layers", "num_attention_heads")}
        return varied(transformers.FalconForCausalLM(transformers.FalconConfig(hidden_size=64, **sizes)))
    if family == "Llava":
        widths = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        vision = transformers.CLIPVisionConfig(num_hidden_layers=2, image_size=8, patch_size=4, **widths)
        config = transformers.LlavaConfig(
            text_config=transformers.LlamaConfig(**SIZES), vision_config=vision, image_token_index=95
        )
        return varied(transformers.LlavaForConditionalGeneration(config))
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"this transformers has no {family}")
    model = language_model(family, **_SMALL | EXPERTS[family] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            parameter.data.normal_(std=0.1)
        if "post_expert_norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits
