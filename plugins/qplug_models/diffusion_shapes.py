"""Builds diffusion transformers of FLUX.1-dev's and Wan-14B's shapes, with seeded random weights."""

from __future__ import annotations

from dataclasses import replace

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel

import qplug
from qplug_models.denoiser import denoiser_workload
from qplug_models.random_weights import with_random_weights

_DOUBLE_BLOCKS = 19
_WAN_BLOCKS = 40
_WAN_FRAMES = 81


def flux_workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    """`layers` counts all blocks, of which a third are double ones."""
    layers = layers or 3 * _DOUBLE_BLOCKS
    double = -(-layers // 3)
    sizes = {"num_layers": double, "num_single_layers": layers - double, "guidance_embeds": True}
    model = with_random_weights(lambda: FluxTransformer2DModel(**sizes), device, dtype, seed)
    return denoiser_workload(model, settings, seed, random_weights=True)


def wan_workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    model = with_random_weights(
        lambda: WanTransformer3DModel(num_layers=layers or _WAN_BLOCKS), device, dtype, seed
    )
    settings = replace(settings, frames=settings.frames or _WAN_FRAMES)
    return denoiser_workload(model, settings, seed, random_weights=True)
