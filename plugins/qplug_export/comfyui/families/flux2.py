"""FLUX.2: dev, and klein, which has no guidance."""

from qplug_export.comfyui.families.flux import DOUBLE, LAST_MODULATION, SHARED, SINGLE, embedder, measure
from qplug_export.comfyui.family import HEAD_SIZE, Family, within

_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")

FLUX2 = Family(
    "FLUX.2",
    classes=("Flux2Transformer2DModel",),
    marks=("double_stream_modulation_img.lin.weight",),
    names={
        **SHARED,
        **embedder("time_in", "time_guidance_embed.timestep_embedder"),
        **embedder("guidance_in", "time_guidance_embed.guidance_embedder"),
        **{f"{name}.lin": f"{name}.linear" for name in _MODULATIONS},
        **within(
            *DOUBLE,
            {
                "img_mlp.0": "ff.linear_in",
                "img_mlp.2": "ff.linear_out",
                "txt_mlp.0": "ff_context.linear_in",
                "txt_mlp.2": "ff_context.linear_out",
            },
        ),
        **within(*SINGLE, {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}),
    },
    assumed={
        "patch_size": 1,
        "attention_head_dim": HEAD_SIZE,
        "axes_dims_rope": [32, 32, 32, 32],
        "rope_theta": 2000,
        "mlp_ratio": 3.0,
        "timestep_guidance_channels": 256,
    },
    measure=measure,
    swapped=(LAST_MODULATION,),
)
