"""Builds a diffusion transformer of FLUX.1-dev's shape, with seeded random weights."""

from __future__ import annotations

import torch
from diffusers import FluxTransformer2DModel

import qplug
from qplug_models.denoiser import denoiser_workload
from qplug_models.random_weights import with_random_weights

_DOUBLE_BLOCKS = 19


def workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    """`layers` counts all blocks, of which a third are double ones."""
    layers = layers or 3 * _DOUBLE_BLOCKS
    double = -(-layers // 3)
    sizes = {"num_layers": double, "num_single_layers": layers - double, "guidance_embeds": True}
    model = with_random_weights(lambda: FluxTransformer2DModel(**sizes), device, dtype, seed)
    return denoiser_workload(model, settings, seed, random_weights=True)
