"""Builds an image encoder of ViT-B/16's shape, with seeded random weights. It is small enough for a CPU."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from transformers import AutoModel, ViTConfig

import qplug
from qplug_models.random_weights import with_random_weights
from qplug_models.vision import vision_workload


def workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    config = ViTConfig(num_hidden_layers=layers) if layers else ViTConfig()
    build = functools.partial(AutoModel.from_config, config, dtype=dtype)
    built = vision_workload(with_random_weights(build, device, dtype, seed), None, settings)
    return replace(built, random_weights=True)
