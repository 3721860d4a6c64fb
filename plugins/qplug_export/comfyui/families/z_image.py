"""Z-Image, which ComfyUI runs as a kind of Lumina 2."""

from __future__ import annotations

from typing import Any

from qplug_export.comfyui.family import Family, Shapes, count_blocks, count_heads, within


def _measure(shapes: Shapes) -> dict[str, Any]:
    width, patch = shapes["x_embedder.weight"]
    return {
        "dim": width,
        "in_channels": patch // 4,
        "n_heads": count_heads(width),
        "n_kv_heads": count_heads(width),
        "n_layers": count_blocks(shapes, "layers"),
        "n_refiner_layers": count_blocks(shapes, "noise_refiner"),
        "cap_feat_dim": shapes["cap_embedder.1.weight"][1],
        "siglip_feat_dim": shapes.get("siglip_embedder.0.weight", [None])[0],
        "axes_lens": [1536, 512, 512],
    }


Z_IMAGE = Family(
    "Z-Image",
    classes=("ZImageTransformer2DModel",),
    marks=("cap_pad_token", "x_embedder.weight"),
    names={
        "x_embedder": "all_x_embedder.2-1",
        "final_layer": "all_final_layer.2-1",
        **within(
            "*.*.attention",
            "*.*.attention",
            {"qkv": ("to_q", "to_k", "to_v"), "out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"},
        ),
    },
    assumed={
        "dim": 3840,
        "all_patch_size": [2],
        "all_f_patch_size": [1],
        "n_refiner_layers": 2,
        "axes_dims": [32, 48, 48],
        "rope_theta": 256.0,
        "t_scale": 1000.0,
    },
    measure=_measure,
    ignored=("norm_final.weight",),
)
