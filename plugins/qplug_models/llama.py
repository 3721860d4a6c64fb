"""Builds a language model with seeded random weights."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import qplug
from qplug_models.random_weights import with_random_weights

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
_CALIBRATION_WINDOWS = 32


def random_language_model(config: Any, device: torch.device, dtype: torch.dtype, seed: int) -> Any:
    build = functools.partial(AutoModelForCausalLM.from_config, config, dtype=dtype)
    model = with_random_weights(build, device, dtype, seed, config.initializer_range)
    model.tie_weights()
    return model


def workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    config = LlamaConfig(**LLAMA_8B | ({"num_hidden_layers": layers} if layers else {}))
    workload = qplug.text_workload(random_language_model(config, device, dtype, seed), None, settings)

    def calibration() -> qplug.Calibration:
        # Text that random weights sample is no better than this, and takes minutes.
        count, length = settings.calibration_samples or _CALIBRATION_WINDOWS, int(workload.details["seq_len"])
        generator = torch.Generator().manual_seed(seed + 1)
        windows = torch.randint(config.vocab_size, (count, 1, length), generator=generator).to(device)
        batches = [{"input_ids": window, "use_cache": False, "logits_to_keep": 1} for window in windows]
        return qplug.Calibration(batches, f"{count} x {length} random tokens")

    return replace(workload, random_weights=True, calibration=calibration)
