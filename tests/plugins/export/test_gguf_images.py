"""With its mmproj file, llama.cpp predicts after an image what transformers does."""

import base64
import io

import exports
import PIL.Image
import pytest
import torch
import transformers
from gguf_models import exported, gguf_model
from llama_cpp_programs import needs_llama_cpp, their_server
from tiny_models import relative_error

gguf = pytest.importorskip("gguf")
TOWER = {"hidden_size": 64, "intermediate_size": 80, "patch_size": 8}
IMAGE_TOKEN = exports.VOCABULARY - 1
QWEN = {
    "vision_config": TOWER
    | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 64},
    "image_token_id": IMAGE_TOKEN,
}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA3 = {
    "vision_config": GEMMA_TOWER | {"image_size": 64, "vision_use_head": False},
    "mm_tokens_per_image": 16,
    "image_token_index": IMAGE_TOKEN,
}
GEMMA4 = {
    "vision_config": GEMMA_TOWER
    | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 32}
    | {"use_clipped_linears": True, "standardize": True},
    "image_token_id": IMAGE_TOKEN,
}


def qwen_inputs(image, is_image):
    images = transformers.Qwen2VLImageProcessorPil(patch_size=8, do_resize=False)
    return images, {**images(image, return_tensors="pt"), "mm_token_type_ids": is_image}


def gemma3_inputs(image, is_image):
    images = transformers.Gemma3ImageProcessorPil(do_resize=False)
    return images, {
        "pixel_values": images(image, return_tensors="pt").pixel_values,
        "token_type_ids": is_image,
    }


def gemma4_inputs(image, is_image):
    images = transformers.Gemma4ImageProcessorPil(patch_size=8, do_resize=False, max_soft_tokens=70)
    inputs = images(image, return_tensors="pt")
    pixels = {name: inputs[name] for name in ("pixel_values", "image_position_ids")}
    return images, pixels | {"mm_token_type_ids": is_image}


# Each has its configuration, its inputs, the tokens around an image, and an image's side and tokens.
CASES = {
    "qwen3_5": (QWEN, qwen_inputs, ("<|vision_start|>", "<|vision_end|>"), 64, 16),
    "qwen3_5_moe": (QWEN, qwen_inputs, ("<|vision_start|>", "<|vision_end|>"), 64, 16),
    "gemma3": (GEMMA3, gemma3_inputs, ("<start_of_image>", "<end_of_image>"), 64, 16),
    "gemma4": (GEMMA4, gemma4_inputs, ("<|image>", "<image|>"), 96, 16),
}


def vision_model(family):
    changes = {"sliding_window": 64, "pad_token_id": 0} if "gemma" in family else {}
    if family == "gemma4":
        changes["use_bidirectional_attention"] = "vision"
    model = gguf_model(family, CASES[family][0], **changes)
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max")):
            buffer.fill_(1.5 if name.endswith("_max") else -1.25)
        elif "std_" in name:
            buffer.uniform_(0.5, 1.5)
    return model


@needs_llama_cpp
@pytest.mark.extended
@pytest.mark.parametrize("family", CASES)
def test_the_logits_after_an_image_are_transformers(tmp_path, family):
    (_, inputs_of, (start, end), side, count), model = CASES[family], vision_model(family)
    tokenizer = exports.tokenizer(exports.LLAMA3_WORDS)
    tokenizer.add_tokens([start, end], special_tokens=True)
    tokens = torch.tensor(
        [[*tokenizer.encode(f"The{start}"), *[IMAGE_TOKEN] * count, *tokenizer.encode(f"{end}fox")]]
    )
    image, file = (
        PIL.Image.fromarray(torch.randint(256, (side, side, 3), dtype=torch.uint8).numpy()),
        io.BytesIO(),
    )
    image.save(file, "PNG")
    images, inputs = inputs_of(image, (tokens == IMAGE_TOKEN).long())
    # A weight that 16 bits do not hold keeps the files in FP32, so that llama.cpp rounds no inputs.
    model.get_input_embeddings().weight.data[0, 0] = 0.1
    folder = exported(
        model,
        tmp_path,
        "int4:kernel=reference:include=*.layers.1.self_attn.o_proj:exclude=*vision*",
        tokenizer=tokenizer,
        processor=images,
    )
    projector, language = sorted(folder.glob("*.gguf"))
    limits = ["--image-min-tokens", count, "--image-max-tokens", count]
    with their_server(language, "--mmproj", projector, *limits) as complete:
        prompt = {
            "prompt_string": "The<media>fox",
            "multimodal_data": [base64.b64encode(file.getvalue()).decode()],
        }
        answer = complete(
            prompt, n_predict=1, n_probs=exports.VOCABULARY, temperature=0, grammar='root ::= "T"'
        )
    assert answer["tokens_evaluated"] == tokens.numel()
    found = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
    theirs = torch.tensor([found[number] for number in range(exports.VOCABULARY)])

    @torch.no_grad()
    def error(**changes):
        ours = model(tokens, **inputs | changes).logits[0, -1]
        return relative_error(theirs - theirs.mean(), ours - ours.mean())

    if family == "gemma4" and error() > 0.01:
        # Build 9222 normalizes after the projection, and not before it, as the export warns.
        model.model.embed_vision.register_forward_hook(lambda *call: torch.rms_norm(call[-1], [128]))
    assert error() < 0.01
    assert error(pixel_values=inputs["pixel_values"].flip(-1)) > 0.1


def test_a_vision_tower_stays_float_by_default_and_is_written_whole_if_it_was_compressed(tmp_path):
    model, companions = vision_model("qwen3_5"), {"tokenizer": exports.tokenizer(exports.LLAMA3_WORDS)}
    planned = exports.planned(model, "int4", "gguf", companions)
    assert all("exclude=model.visual.*" in each for each in planned.variants)
    with pytest.warns(UserWarning, match="as floats, since blocks of 32 do not divide the 80 features"):
        folder = exported(model, tmp_path, "int4")
    tensors = {each.name: each for each in gguf.GGUFReader(next(folder.glob("mmproj-*"))).tensors}
    for name, layer in {"ffn_up": "linear_fc1", "ffn_down": "linear_fc2"}.items():
        stored, ours = (
            tensors[f"v.blk.1.{name}.weight"],
            model.model.visual.blocks[1].mlp.get_submodule(layer),
        )
        decoded = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        torch.testing.assert_close(decoded, ours.dequantize(), rtol=2**-11, atol=0)


@pytest.mark.extended
def test_an_audio_tower_is_left_out_and_that_is_said(tmp_path):
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    model = gguf_model("gemma4", GEMMA4 | {"audio_config": audio})
    with pytest.warns(UserWarning, match=r"left out \d+ tensors, such as 'model\.audio_tower"):
        assert len(list(exported(model, tmp_path, "float").glob("*.gguf"))) == 2
