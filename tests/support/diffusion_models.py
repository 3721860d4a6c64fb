"""Tiny diffusers models and pipelines of today's families, with random weights."""

import diffusers
import transformers
from pretrained_folders import CHARACTERS, character_tokenizer

_NARROW = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
_UNET = {"down_block_types": ("CrossAttnDownBlock2D",), "cross_attention_dim": 32, "attention_head_dim": 2}
_HEADS = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
_JOINT = {**_HEADS, "joint_attention_dim": 32, "pooled_projection_dim": 32}
_FLUX = {**_JOINT, "in_channels": 16, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6)}
_SD3 = {**_JOINT, "sample_size": 8, "in_channels": 4, "out_channels": 4, "caption_projection_dim": 32}
_CONFIGS = {
    "UNet2DConditionModel": {**_NARROW, **_UNET, "sample_size": 8, "up_block_types": ("CrossAttnUpBlock2D",)},
    "ControlNetModel": {**_NARROW, **_UNET, "conditioning_embedding_out_channels": (4,)},
    "AutoencoderKL": {**_NARROW, "shift_factor": 0.0},
    "FluxTransformer2DModel": _FLUX,
    "FluxControlNetModel": _FLUX,
    "SD3Transformer2DModel": _SD3,
    "SD3ControlNetModel": _SD3,
    "WanTransformer3DModel": {**_HEADS, "text_dim": 32, "ffn_dim": 64, "freq_dim": 32},
    "AutoencoderKLWan": {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    "PixArtTransformer2DModel": {**_HEADS, "sample_size": 8, "cross_attention_dim": 32},
}


def tiny(kind, **changes):
    return getattr(diffusers, kind)(**_CONFIGS[kind] | changes).eval()


def _tokenizer():
    tokenizer = character_tokenizer()
    tokenizer.model_max_length = 77
    return tokenizer


def _clip():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=len(CHARACTERS), bos_token_id=1, eos_token_id=2, **sizes)
    return transformers.CLIPTextModel(config).eval()


def _t5(kind):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    return kind(kind.config_class(vocab_size=len(CHARACTERS), **sizes)).eval()


def stable_diffusion(kind="StableDiffusionPipeline", **parts):
    return getattr(diffusers, kind)(
        vae=tiny("AutoencoderKL"),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        unet=tiny("UNet2DConditionModel"),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1, timestep_spacing="leading"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **parts,
    )


def flux():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        tiny("AutoencoderKL", block_out_channels=(4, 4, 4), **blocks),
        _clip(),
        _tokenizer(),
        _t5(transformers.T5EncoderModel),
        _tokenizer(),
        tiny("FluxTransformer2DModel", guidance_embeds=True),
    )


def wan():
    return diffusers.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=_t5(transformers.UMT5EncoderModel),
        vae=tiny("AutoencoderKLWan"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=tiny("WanTransformer3DModel"),
    )
