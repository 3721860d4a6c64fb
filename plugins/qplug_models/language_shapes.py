"""Builds the built-in language models, which have the shapes of real ones and seeded random weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

import qplug
from qplug_models.random_weights import with_random_weights

_CALIBRATION_WINDOWS = 32
# These factors are powers of two, so the weights stay BF16 values in any dtype.
_EMBEDDING_GAIN = 64
_MIXER_GAIN = 1 / 8
_CONVOLUTION_GAIN = 32


def _shape(config_class: str, depth: int, **settings: Any) -> Callable[..., Any]:
    def config(layers: int | None = None) -> Any:
        return getattr(transformers, config_class)(num_hidden_layers=layers or depth, **settings)

    return config


_GEMMA4 = {
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
}
# Each function takes an optional number of layers, and gives the transformers configuration.
SHAPES: dict[str, Callable[..., Any]] = {
    "llama-8b": _shape(
        "LlamaConfig",
        32,
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
        bos_token_id=128000,
        eos_token_id=128001,
    ),
    "qwen3-30b-a3b": _shape("Qwen3MoeConfig", 48, head_dim=128, norm_topk_prob=True),
    "qwen3.5-35b-a3b": _shape("Qwen3_5MoeTextConfig", 40),
    "qwen3.5-27b": _shape(
        "Qwen3_5TextConfig",
        64,
        hidden_size=5120,
        intermediate_size=17408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
    ),
    "gpt-oss-20b": _shape("GptOssConfig", 24, num_local_experts=32),
    "gemma4-31b": _shape(
        "Gemma4TextConfig",
        60,
        hidden_size=5376,
        intermediate_size=21504,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
        **_GEMMA4,
    ),
    "gemma4-26b-a4b": _shape(
        "Gemma4TextConfig",
        30,
        hidden_size=2816,
        intermediate_size=2112,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        **_GEMMA4,
    ),
}


@torch.no_grad()
def random_language_model(config: Any, device: torch.device, dtype: torch.dtype, seed: int) -> Any:
    """Builds the causal language model of a transformers configuration, with seeded random weights."""
    build = functools.partial(transformers.AutoModelForCausalLM.from_config, config, dtype=dtype)
    model = with_random_weights(build, device, dtype, seed, config.initializer_range)
    model.tie_weights()
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if "Norm" in type(module).__name__:
            model._init_weights(
                module
            )  # Some families multiply by the weight, and others by one more than it.
    for module in model.modules():
        _give_trained_magnitudes(module, generator)
    _keep_tokens_apart(model)
    return model


def _give_trained_magnitudes(module: Any, generator: torch.Generator) -> None:
    """Sets those of a module's parameters for which small values around zero make no sense."""

    def log_uniform(low: float, high: float, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape).uniform_(math.log(low), math.log(high), generator=generator)

    if hasattr(module, "A_log") and hasattr(module, "dt_bias"):
        # The heads of a recurrent layer remember from about one token to a thousand.
        module.A_log.copy_(log_uniform(1, 16, module.A_log).bfloat16())
        module.dt_bias.copy_(log_uniform(0.001, 0.1, module.dt_bias).bfloat16())
    if isinstance(module, torch.nn.Conv1d):
        module.weight.mul_(_CONVOLUTION_GAIN)
    if hasattr(module, "q_norm") and getattr(module, "scaling", None) == 1:
        # Gemma 4 leaves the scaling of scores to this norm. With ones there, rounding decides which key wins.
        module.q_norm.weight.fill_(torch.tensor(module.head_dim**-0.5).bfloat16().item())
    if hasattr(module, "per_expert_scale"):
        module.per_expert_scale.fill_(1)
        module.scale.fill_(round(module.hidden_size**0.5))


def _keep_tokens_apart(model: Any) -> None:
    """Lets a token's own embedding outweigh what it takes from the others.

    Random attention averages its inputs, so after a few layers all tokens would be alike. A router would then
    send them to the same few experts, which makes a batch look faster than it is.
    """
    table = model.get_input_embeddings().weight
    if table is not model.get_output_embeddings().weight:
        table.mul_(_EMBEDDING_GAIN)
    for name, module in model.named_modules():
        if name.endswith((".o_proj", ".out_proj")):
            module.weight.mul_(_MIXER_GAIN)
        elif hasattr(module, "pre_feedforward_layernorm"):
            # In such a block a norm follows attention, and would undo the projection's gain.
            module.post_attention_layernorm.weight.mul_(_MIXER_GAIN)


def workload(
    name: str,
    layers: int | None,
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
    settings: qplug.Settings,
) -> qplug.Workload:
    config = SHAPES[name](layers)
    workload = qplug.text_workload(random_language_model(config, device, dtype, seed), None, settings)

    def calibration() -> qplug.Calibration:
        # Text that random weights sample is no better than this, and takes minutes.
        count, length = settings.calibration_samples or _CALIBRATION_WINDOWS, int(workload.details["seq_len"])
        generator = torch.Generator().manual_seed(seed + 1)
        windows = torch.randint(config.vocab_size, (count, 1, length), generator=generator).to(device)
        batches = [{"input_ids": window, "use_cache": False, "logits_to_keep": 1} for window in windows]
        return qplug.Calibration(batches, f"{count} x {length} random tokens")

    return replace(workload, random_weights=True, calibration=calibration)
