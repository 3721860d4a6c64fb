"""Today's architectures leave whole, under their source's names, and give qplug's logits in transformers."""

import json
import re
import warnings

import exports
import pytest
import torch
import transformers
import vision_language_models
from expert_models import TOKENS, todays_model
from language_models import language_model
from safetensors.torch import load_file, save_file
from small_transformers import small_model
from tiny_models import relative_error
from transformers.quantizers import auto

import qplug
from qplug.variants.recipe import Recipe

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:transformers refuses these|vLLM takes this")
FORMAT = "compressed-tensors"
EXACT = "int4:kernel=reference"
WIDE = {"moe_intermediate_size": 128, "intermediate_size": 128, "num_experts": 4, "num_hidden_layers": 1}
extended = pytest.mark.extended


def text(make):
    return lambda: (make(), {"input_ids": TOKENS})


def qwen2_5_vl():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLConfig(
        text_config=sizes | rope | {"vocab_size": 96, "num_hidden_layers": 1}, vision_config=vision
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config).eval()


MODELS = {
    "granite": text(lambda: language_model("granite")),
    "llava": text(lambda: todays_model("Llava")),
    "gpt-oss": text(lambda: language_model("gpt-oss")),
    "gemma4 experts": text(lambda: language_model("gemma4 experts")),
    "qwen3.5 experts": text(lambda: language_model("qwen3.5 experts")),
    "glm": text(lambda: small_model("glm4_moe", "CAUSAL_LM")),
    "llama4": text(lambda: todays_model("Llama4Text")),
    "gpt-neox": text(lambda: small_model("gpt_neox", "CAUSAL_LM")),
    "qwen2.5-vl": text(qwen2_5_vl),
    "qwen3.5 with images": vision_language_models.qwen,
    "gemma3 with images": vision_language_models.gemma3,
    "gemma4 with images": vision_language_models.gemma4,
}


def planned_export(model, variant, folder):
    qplug.quantize(model, exports.planned(model, variant, FORMAT, {}))
    qplug.export(model, folder, FORMAT)
    return load_file(folder / "model.safetensors")


@torch.no_grad()
def error_in_transformers(model, folder, inputs=None):
    inputs = inputs or {"input_ids": TOKENS}
    return relative_error(
        exports.reloaded(type(model), folder)(**inputs).logits.float(), model(**inputs).logits.float()
    )


@pytest.mark.parametrize(
    "name", [*list(MODELS)[:2], *(pytest.param(each, marks=extended) for each in list(MODELS)[2:])]
)
def test_the_language_model_is_compressed_under_its_sources_names(tmp_path, name):
    model, inputs = MODELS[name]()
    model.save_pretrained(tmp_path / "source")
    model = type(model).from_pretrained(tmp_path / "source")
    tensors = planned_export(model, EXACT, tmp_path / "out")
    assert exports.stored_modules(tmp_path / "out") == exports.stored_modules(tmp_path / "source")
    packed = {key for key in tensors if key.endswith(".weight_packed")}
    assert packed and not any("vis" in key or "projector" in key for key in packed)
    assert all(
        each.ndim < 3 and not key.endswith(".weight") for key, each in tensors.items() if ".experts." in key
    )
    assert error_in_transformers(model, tmp_path / "out", inputs) < 1e-5


@extended
@pytest.mark.parametrize(
    ("variant", "tolerance"),
    [
        *(
            (f"{each}:kernel=reference", 1e-5)
            for each in ("int2", "int3:zero_point=true", "int5", "int6", "int8-weights")
        ),
        # compressed-tensors decodes 4-bit floats to BF16, and transformers does not round experts' inputs.
        *((each, 0.02) for each in ("nvfp4:kernel=reference", "mxfp4:kernel=reference")),
        *((each, 0.15) for each in ("fp8", "fp8:block=128", "fp8-weights", "dense")),
        (
            Recipe({"*": "int6:kernel=reference", "*.o_proj": "int3:kernel=reference", "*.experts.*": EXACT}),
            1e-5,
        ),
    ],
)
def test_each_format_holds_experts(tmp_path, variant, tolerance):
    dtype = torch.bfloat16 if "fp4" in str(variant) else torch.float32
    model = language_model("Qwen3Moe", dtype=dtype, num_experts_per_tok=4, **WIDE)
    tensors = planned_export(model, variant, tmp_path)
    assert "model.layers.0.mlp.experts.3.up_proj.weight_scale" in tensors
    assert error_in_transformers(model, tmp_path) < tolerance


@pytest.mark.parametrize("variant", ["int4", "fp8"])
def test_a_bf16_model_gets_scales_that_load_as_they_are(tmp_path, variant):
    model = todays_model("Llava").bfloat16()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the scales were rounded")
        scales = planned_export(model, variant, tmp_path)[
            "language_model.model.layers.0.mlp.up_proj.weight_scale"
        ]
    assert scales.dtype == torch.bfloat16
    assert torch.equal(
        scales.float(), model.model.language_model.layers[0].mlp.up_proj.export_codes().scales.float()
    )
    assert error_in_transformers(model, tmp_path) < 0.15


def test_experts_of_two_groups_are_stored_in_the_narrower(tmp_path):
    model = todays_model("Qwen3Moe")
    qplug.quantize(model, EXACT)
    qplug.export(model, tmp_path, FORMAT)
    assert error_in_transformers(model, tmp_path) < 1e-5


def test_joined_layers_share_a_global_scale(tmp_path):
    model = language_model("llama", num_hidden_layers=1)
    model.model.layers[0].self_attn.k_proj.weight.data *= 0.01
    tensors = planned_export(model, "nvfp4", tmp_path)
    assert (
        len({tensors[f"model.layers.0.self_attn.{each}_proj.weight_global_scale"].item() for each in "qkv"})
        == 1
    )


@extended
def test_a_tower_keeps_the_prefix_of_its_source_and_is_compressed_if_asked(tmp_path):
    todays_model("Llava").save_pretrained(source := tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    older = {
        key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in tensors.items()
    }
    save_file(older, source / "model.safetensors", {"format": "pt"})
    model = transformers.LlavaForConditionalGeneration.from_pretrained(source)
    tensors = planned_export(model, f"{EXACT}:include=*", tmp_path / "out")
    assert exports.stored_modules(tmp_path / "out") == exports.stored_modules(source)
    assert "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight_packed" in tensors
    assert error_in_transformers(model, tmp_path / "out") < 1e-5


@pytest.mark.parametrize("family", ["Mixtral", pytest.param("GptOss", marks=extended)])
def test_the_float_backend_gives_the_source_again(tmp_path, family):
    model = todays_model(family)
    model.save_pretrained(tmp_path / "source")
    tensors = planned_export(model, "float", tmp_path / "out")
    torch.testing.assert_close(tensors, load_file(tmp_path / "source/model.safetensors"), rtol=0, atol=0)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_a_processor_that_was_not_loaded_travels_as_files(tmp_path):
    todays_model("Llava").save_pretrained(source := tmp_path / "source")
    (source / "preprocessor_config.json").write_text('{"size": 8}')
    (source / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    planned_export(
        transformers.LlavaForConditionalGeneration.from_pretrained(source), "fp8", out := tmp_path / "out"
    )
    assert (out / "preprocessor_config.json").read_text() == '{"size": 8}'
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


@pytest.mark.parametrize(
    ("family", "variant"), [("granite", EXACT), pytest.param("Qwen3Moe", "nvfp4", marks=extended)]
)
def test_without_qplug_transformers_raises_until_the_cards_code_has_run(
    tmp_path, monkeypatch, family, variant
):
    model = language_model(family, num_experts_per_tok=2, **WIDE)
    planned_export(model, variant, tmp_path)
    expected = exports.reloaded(type(model), tmp_path).state_dict()
    monkeypatch.setattr("transformers.modeling_utils.get_hf_quantizer", auto.get_hf_quantizer)
    with pytest.raises(ValueError, match=r"first run `import qplug\.hf` or the code"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    code = (tmp_path / "README.md").read_text().split("```")[1].removeprefix("python")
    assert not re.search(r"^\s*(from|import) qplug", code, re.MULTILINE)
    exec(code, {})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


def test_experts_that_transformers_can_read_need_no_code(tmp_path, monkeypatch):
    planned_export(model := todays_model("Mixtral"), EXACT, tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.get_hf_quantizer", auto.get_hf_quantizer)
    assert error_in_transformers(model, tmp_path) < 1e-5
    assert "```" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("variant", [EXACT, pytest.param(f"{EXACT}:zero_point=true", marks=extended)])
def test_gpt_oss_has_vllms_names_and_is_read_again(tmp_path, variant):
    tensors = planned_export(model := todays_model("GptOss"), variant, tmp_path / "out")
    assert {f"model.layers.1.mlp.experts.3.{each}_weight_packed" for each in ("w13", "w2")} <= tensors.keys()
    assert error_in_transformers(model, tmp_path / "out") < 1e-5
    again = qplug.load(tmp_path / "out")
    assert "transformers_weights" not in again.config
    qplug.export(again, tmp_path / "again", FORMAT)
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), tensors, rtol=0, atol=0)


@extended
@pytest.mark.parametrize("lost", [".experts.7.", ".experts."])
def test_missing_experts_are_not_made_up(tmp_path, lost):
    tensors = planned_export(model := language_model("granite"), EXACT, tmp_path)
    save_file({key: each for key, each in tensors.items() if lost not in key}, tmp_path / "model.safetensors")
    with pytest.raises((RuntimeError, ValueError), match=r"conversion of the weights|were not found"):
        type(model).from_pretrained(tmp_path)


@extended
@pytest.mark.parametrize("options", ["", ":zero_point=true"])
@torch.no_grad()
def test_a_class_for_text_alone_finds_each_layers_scheme(tmp_path, options):
    model = small_model("qwen3_5_moe", "IMAGE_TEXT_TO_TEXT")
    planned_export(model, f"{EXACT}{options}:exclude=*.o_proj", tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(loaded) is transformers.Qwen3_5MoeForCausalLM and not report["missing_keys"]
    assert relative_error(loaded(TOKENS).logits, model(TOKENS).logits) < 1e-5
