"""Qwen-Image, with its Edit and Layered models. ComfyUI keeps diffusers' names."""

from __future__ import annotations

from typing import Any

from qplug_export.comfyui.family import HEAD_SIZE, Family, Shapes, count_blocks, count_heads


def _measure(shapes: Shapes) -> dict[str, Any]:
    width, channels = shapes["img_in.weight"]
    is_layered = "time_text_embed.addition_t_embedding.weight" in shapes
    return {
        "in_channels": channels,
        "out_channels": shapes["proj_out.weight"][0] // 4,
        "num_attention_heads": count_heads(width),
        "num_layers": count_blocks(shapes, "transformer_blocks"),
        "joint_attention_dim": shapes["txt_in.weight"][1],
        "use_additional_t_cond": is_layered,
        "use_layer3d_rope": is_layered,
    }


QWEN_IMAGE = Family(
    "Qwen-Image",
    classes=("QwenImageTransformer2DModel",),
    marks=("txt_norm.weight", "transformer_blocks.0.img_mod.1.weight"),
    names={},
    assumed={
        "patch_size": 2,
        "num_attention_heads": 24,
        "attention_head_dim": HEAD_SIZE,
        "axes_dims_rope": [16, 56, 56],
    },
    measure=_measure,
    # Qwen-Image-Edit-2511 gives its reference images the timestep zero.
    flags={"__index_timestep_zero__": "zero_cond_t"},
)
