"""FLUX.1: dev, schnell, Fill and Kontext. FLUX.2 shares most of these names."""

from __future__ import annotations

from typing import Any

from qplug_export.comfyui.family import HEAD_SIZE, Family, Names, Shapes, count_blocks, count_heads, within

DOUBLE, SINGLE = (
    ("double_blocks.*", "transformer_blocks.*"),
    ("single_blocks.*", "single_transformer_blocks.*"),
)
QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
LAST_MODULATION = "final_layer.adaLN_modulation.1"


def embedder(stored: str, own: str) -> Names:
    return within(stored, own, {"in_layer": "linear_1", "out_layer": "linear_2"})


def _norms(stored: str, own: str) -> Names:
    """Every version of ComfyUI reads "scale", and newer ones save "weight"."""
    sides = {f"{stored}.query_norm": f"{own}_q", f"{stored}.key_norm": f"{own}_k"}
    return {f"{name}.scale": f"{norm}.weight" for name, norm in sides.items()} | sides


def measure(shapes: Shapes) -> dict[str, Any]:
    width, channels = shapes["img_in.weight"]
    return {
        "in_channels": channels,
        "out_channels": shapes["final_layer.linear.weight"][0],
        "num_attention_heads": count_heads(width),
        "num_layers": count_blocks(shapes, "double_blocks"),
        "num_single_layers": count_blocks(shapes, "single_blocks"),
        "joint_attention_dim": shapes["txt_in.weight"][1],
        "guidance_embeds": "guidance_in.in_layer.weight" in shapes,
    }


SHARED: Names = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    LAST_MODULATION: "norm_out.linear",
    **within(
        *DOUBLE,
        {
            "img_attn.qkv": QKV,
            "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
            **_norms("img_attn.norm", "attn.norm"),
            **_norms("txt_attn.norm", "attn.norm_added"),
        },
    ),
    **within(*SINGLE, _norms("norm", "attn.norm")),
}

FLUX = Family(
    "Flux",
    classes=("FluxTransformer2DModel",),
    marks=("img_in.weight", "vector_in.in_layer.weight"),
    names={
        **SHARED,
        **embedder("time_in", "time_text_embed.timestep_embedder"),
        **embedder("vector_in", "time_text_embed.text_embedder"),
        **embedder("guidance_in", "time_text_embed.guidance_embedder"),
        **within(
            *DOUBLE,
            {
                "img_mod.lin": "norm1.linear",
                "txt_mod.lin": "norm1_context.linear",
                "img_mlp.0": "ff.net.0.proj",
                "img_mlp.2": "ff.net.2",
                "txt_mlp.0": "ff_context.net.0.proj",
                "txt_mlp.2": "ff_context.net.2",
            },
        ),
        **within(
            *SINGLE, {"modulation.lin": "norm.linear", "linear1": (*QKV, "proj_mlp"), "linear2": "proj_out"}
        ),
    },
    assumed={"patch_size": 1, "attention_head_dim": HEAD_SIZE, "axes_dims_rope": [16, 56, 56]},
    measure=lambda shapes: (
        measure(shapes) | {"pooled_projection_dim": shapes["vector_in.in_layer.weight"][1]}
    ),
    swapped=(LAST_MODULATION,),
)
