"""Builds an image encoder of ViT-L/16's shape, with seeded random weights."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from transformers import AutoModel, ViTConfig

import qplug
from qplug_models.random_weights import with_random_weights
from qplug_models.vision import vision_workload

_SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
_LAYERS = 24
_BATCH = 64


def workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    config = ViTConfig(**_SIZES, num_hidden_layers=layers or _LAYERS)
    build = functools.partial(AutoModel.from_config, config, dtype=dtype)
    model = with_random_weights(build, device, dtype, seed)
    built = vision_workload(model, None, replace(settings, batch=settings.batch or _BATCH))
    return replace(built, random_weights=True)
