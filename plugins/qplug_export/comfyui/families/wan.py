"""Wan 2.1 and 2.2, from text, from an image or from a first and a last frame, and VACE."""

from __future__ import annotations

from typing import Any

from qplug_export.comfyui.family import HEAD_SIZE, Family, Names, Shapes, count_blocks, count_heads, within

_VACE = "WanVACETransformer3DModel"
_ATTENTION = {
    **{side: f"to_{side}" for side in "qkv"},
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}
_BLOCK: Names = {
    **within("self_attn", "attn1", _ATTENTION),
    **within("cross_attn", "attn2", _ATTENTION),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    # The norm before the attention to the text is the only one with weights.
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}


def _measure(shapes: Shapes) -> dict[str, Any]:
    width, channels = shapes["patch_embedding.weight"][:2]
    layers, sees_images = count_blocks(shapes, "blocks"), "img_emb.proj.0.weight" in shapes
    config = {
        "in_channels": channels,
        "out_channels": shapes["head.head.weight"][0] // 4,
        "num_attention_heads": count_heads(width),
        "num_layers": layers,
        "ffn_dim": shapes["blocks.0.ffn.0.weight"][0],
        "text_dim": shapes["text_embedding.0.weight"][1],
        "image_dim": shapes["img_emb.proj.0.weight"][0] if sees_images else None,
        "added_kv_proj_dim": width if sees_images else None,
        "pos_embed_seq_len": shapes.get("img_emb.emb_pos", [None, None])[1],
    }
    if not (controlled := count_blocks(shapes, "vace_blocks")):
        return config
    return config | {
        "_class_name": _VACE,
        "vace_layers": list(range(0, layers, max(layers // controlled, 1))),
        "vace_in_channels": shapes["vace_patch_embedding.weight"][1],
    }


WAN = Family(
    "Wan",
    classes=("WanTransformer3DModel", _VACE),
    marks=("head.modulation",),
    names={
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
        "time_projection.1": "condition_embedder.time_proj",
        **within("time_embedding", "condition_embedder.time_embedder", {"0": "linear_1", "2": "linear_2"}),
        **within("text_embedding", "condition_embedder.text_embedder", {"0": "linear_1", "2": "linear_2"}),
        **within(
            "img_emb",
            "condition_embedder.image_embedder",
            {
                "proj.0": "norm1",
                "proj.1": "ff.net.0.proj",
                "proj.3": "ff.net.2",
                "proj.4": "norm2",
                "emb_pos": "pos_embed",
            },
        ),
        **within("blocks.*", "blocks.*", _BLOCK),
        **within(
            "vace_blocks.*", "vace_blocks.*", {**_BLOCK, "before_proj": "proj_in", "after_proj": "proj_out"}
        ),
    },
    assumed={
        "patch_size": [1, 2, 2],
        "attention_head_dim": HEAD_SIZE,
        "freq_dim": 256,
        "cross_attn_norm": True,
    },
    measure=_measure,
)
