"""Builds a diffusion transformer of FLUX.1-dev's shape, with seeded random weights."""

from __future__ import annotations

from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import qplug
from qplug_models.flags import unused_data
from qplug_models.random_weights import with_random_weights

_DOUBLE_BLOCKS = 19
# An image of 1024 by 1024 pixels is this many tokens each way.
_SIDE = 64
_TEXT_LENGTH = 512
_CALIBRATION_CALLS = 4


def workload(
    layers: int | None, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    """`layers` counts all blocks, of which a third are double ones."""
    layers = layers or 3 * _DOUBLE_BLOCKS
    double = -(-layers // 3)
    sizes = {"num_layers": double, "num_single_layers": layers - double, "guidance_embeds": True}
    model = with_random_weights(lambda: FluxTransformer2DModel(**sizes), device, dtype, seed)
    batch, text = settings.batch or 1, settings.seq_len or _TEXT_LENGTH

    def calibration() -> qplug.Calibration:
        count = settings.calibration_samples or _CALIBRATION_CALLS
        calls = [_call(model, 1, text, (index + 0.5) / count, seed + 1 + index) for index in range(count)]
        return qplug.Calibration(calls, f"noise under other seeds, at {count} timesteps")

    return qplug.Workload(
        model,
        kwargs=_call(model, batch, text, 0.5, seed),
        task="diffusion",
        random_weights=True,
        calibration=calibration,
        details={"batch": batch, "seq_len": text, "image_tokens": _SIDE**2},
        warnings=unused_data(settings, "this model is given noise"),
    )


def _call(model: Any, batch: int, text: int, timestep: float, seed: int) -> dict[str, Any]:
    generator, config, steps = torch.Generator().manual_seed(seed), model.config, torch.arange(_SIDE)
    call = {
        "hidden_states": torch.randn(batch, _SIDE**2, config.in_channels, generator=generator),
        "encoder_hidden_states": torch.randn(batch, text, config.joint_attention_dim, generator=generator),
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim, generator=generator),
        "timestep": torch.full((batch,), timestep),
        "guidance": torch.full((batch,), 3.5),
        "img_ids": torch.cartesian_prod(steps[:1], steps, steps),
        "txt_ids": torch.zeros(text, 3),
    }
    return {name: tensor.to(model.device, model.dtype) for name, tensor in call.items()}
