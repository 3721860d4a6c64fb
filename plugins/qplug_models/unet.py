"""Builds a UNet with seeded random weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from torch import nn


def random_unet(config: Mapping[str, Any], device: torch.device, dtype: torch.dtype, seed: int) -> nn.Module:
    """Each layer is drawn on the device in FP32 and cast at once, so the whole is never held in FP32."""
    with torch.device("meta"):
        model: nn.Module = UNet2DConditionModel(**config)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d | nn.GroupNorm | nn.LayerNorm):
                module.to_empty(device=device).reset_parameters()
                module.to(dtype)
    return model.eval()
