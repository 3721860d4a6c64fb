"""Builds image encoders of ViT-L/16's and ViT-B/16's shapes, with seeded random weights."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from transformers import AutoModel, ViTConfig

import qplug
from qplug_models.random_weights import with_random_weights
from qplug_models.vision import vision_workload

_LARGE_SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
_LARGE_LAYERS = 24
_LARGE_BATCH = 64


def large_workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    config = ViTConfig(**_LARGE_SIZES, num_hidden_layers=layers or _LARGE_LAYERS)
    return _workload(config, device, dtype, seed, replace(settings, batch=settings.batch or _LARGE_BATCH))


def base_workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    """This encoder is small enough for a CPU."""
    config = ViTConfig(num_hidden_layers=layers) if layers else ViTConfig()
    return _workload(config, device, dtype, seed, settings)


def _workload(
    config: ViTConfig, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    build = functools.partial(AutoModel.from_config, config, dtype=dtype)
    model = with_random_weights(build, device, dtype, seed)
    return replace(vision_workload(model, None, settings), random_weights=True)
