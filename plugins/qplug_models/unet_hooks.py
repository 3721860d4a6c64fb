"""`--model unet`, `unet-small` and `unet-xl`: diffusion UNets with seeded random weights."""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING, Any

import qplug
from qplug_models.flags import with_flag_use

if TYPE_CHECKING:
    import torch

_CROSS_DOWN, _PLAIN_DOWN = "CrossAttnDownBlock2D", "DownBlock2D"
_CROSS_UP, _PLAIN_UP = "CrossAttnUpBlock2D", "UpBlock2D"

# Each name's default batch size, and the arguments of its UNet2DConditionModel.
UNETS: dict[str, tuple[int, dict[str, Any]]] = {
    # Stable Diffusion 2.
    "unet": (
        6,
        {
            "sample_size": 64,
            "block_out_channels": (320, 640, 1280, 1280),
            "down_block_types": (_CROSS_DOWN, _CROSS_DOWN, _CROSS_DOWN, _PLAIN_DOWN),
            "up_block_types": (_PLAIN_UP, _CROSS_UP, _CROSS_UP, _CROSS_UP),
            "layers_per_block": 2,
            "attention_head_dim": (5, 10, 20, 20),
            "cross_attention_dim": 1024,
            "use_linear_projection": True,
        },
    ),
    "unet-small": (
        2,
        {
            "sample_size": 16,
            "block_out_channels": (64, 128, 128),
            "down_block_types": (_CROSS_DOWN, _CROSS_DOWN, _PLAIN_DOWN),
            "up_block_types": (_PLAIN_UP, _CROSS_UP, _CROSS_UP),
            "layers_per_block": 1,
            "attention_head_dim": (2, 4, 4),
            "cross_attention_dim": 128,
            "use_linear_projection": True,
        },
    ),
    # Stable Diffusion XL.
    "unet-xl": (
        2,
        {
            "sample_size": 128,
            "block_out_channels": (320, 640, 1280),
            "down_block_types": (_PLAIN_DOWN, _CROSS_DOWN, _CROSS_DOWN),
            "up_block_types": (_CROSS_UP, _CROSS_UP, _PLAIN_UP),
            "layers_per_block": 2,
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
    ),
}


@qplug.hookimpl
def qplug_prepare_model(ref: str) -> None:
    if ref.partition(":")[0] in UNETS:
        importlib.import_module("qplug_models.unet")


@qplug.hookimpl
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload | None:
    name, has_option, option = ref.partition(":")
    if name not in UNETS:
        return None
    batch, config = UNETS[name]
    if has_option:
        size = re.fullmatch(r"size=([1-9][0-9]*)", option)
        if size is None:
            raise qplug.UsageError(
                f"{name} takes only the latent's size, as in {name}:size=96, not {option!r}"
            )
        config = config | {"sample_size": int(size[1])}

    from qplug_models.denoiser import denoiser_workload
    from qplug_models.unet import random_unet

    model = random_unet(config, device, dtype, seed)
    workload = denoiser_workload(model, settings, seed, default_batch=batch, random_weights=True)
    return with_flag_use(workload, settings)
