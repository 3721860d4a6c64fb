"""Tiny vision-language models, each with a prompt that holds an image."""

import torch
import transformers
from language_models import GEMMA, SIZES, prompts, varied

HYBRID = SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
}
IMAGE = 95


def with_image(count, marks, end=-2):
    inputs = prompts(12, 9)
    inputs["input_ids"].clamp_(max=IMAGE - 1)[:, 12 + end - count : 12 + end] = IMAGE
    return inputs | {marks: (inputs["input_ids"] == IMAGE).long()}


def qwen(end=-2):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen3_5Config(
        text_config=HYBRID, vision_config=vision | {"out_hidden_size": 128}, image_token_id=IMAGE
    )
    images = {"pixel_values": torch.randn(48, 24), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}
    inputs = with_image(6, "mm_token_type_ids", end) | images
    return varied(transformers.Qwen3_5ForConditionalGeneration(config)), inputs


def gemma3():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA,
        vision_config=vision | {"image_size": 8, "patch_size": 2},
        image_token_index=IMAGE,
        mm_tokens_per_image=4,
    )
    inputs = with_image(4, "token_type_ids") | {"pixel_values": torch.randn(2, 3, 8, 8)}
    return varied(transformers.Gemma3ForConditionalGeneration(config)), inputs


def gemma4():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
    text = {"sliding_window": 9, "head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    config = transformers.Gemma4Config(
        text_config=SIZES | text | {"layer_types": GEMMA["layer_types"]},
        vision_config=vision,
        image_token_id=IMAGE,
    )
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    images = {"pixel_values": torch.rand(2, 16, 12), "image_position_ids": places}
    inputs = with_image(4, "mm_token_type_ids") | images
    return varied(transformers.Gemma4ForConditionalGeneration(config)), inputs
