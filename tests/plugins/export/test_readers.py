"""Nothing of a model is missing from compressed-tensors, and its readers find each layer's scheme."""

import json
import re

import pytest
import torch
import transformers
from expert_models import logits, todays_model
from language_models import language_model
from safetensors.torch import load_file, save_file
from small_transformers import inputs_for, output_of, small_model
from tiny_models import relative_error

import qplug
from qplug.variants.recipe import Recipe

EXACT = "int4:kernel=reference"


def exported(model, variant, folder):
    qplug.quantize(model, variant)
    qplug.export(model, folder, "compressed-tensors")
    return json.loads((folder / "config.json").read_text())


def reloaded(model, folder):
    pytest.importorskip("compressed_tensors")
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded


def served_as(config, layer, kind="Linear"):
    """The type and the bits that SGLang gives a layer. Its rules are stricter than vLLM's.

    A plain entry of `ignore` matches any name that contains it, and a name among the targets beats a class.
    """
    config = config["quantization_config"]

    def matches(entry, plain):
        return re.match(entry[3:], layer) if entry.startswith("re:") else plain

    if any(matches(entry, entry in layer) for entry in config["ignore"]):
        return "float"
    targets = {
        each: group["weights"] for group in config["config_groups"].values() for each in group["targets"]
    }
    weights = targets[next((each for each in targets if matches(each, each == layer)), kind)]
    return f"{weights['type']}{weights['num_bits']}"


def test_joined_layers_have_the_scheme_of_their_parts(tmp_path):
    model = language_model("llama")
    recipe = Recipe({"*": "int4", "*.0.self_attn.*": "fp8", "*.1.mlp.*": "baseline"})
    config = exported(model, recipe, tmp_path)
    layers = [
        f"model.layers.{n}.{role}" for role in ("self_attn.qkv_proj", "mlp.gate_up_proj") for n in (0, 1)
    ]
    assert [served_as(config, layer) for layer in layers] == ["float8", "int4", "int4", "float"]
    assert relative_error(logits(reloaded(model, tmp_path)), logits(model)) < 0.15


def test_a_model_without_a_head_is_found_under_the_servers_prefix(tmp_path):
    recipe = Recipe({"*": "int4", "*.0.mlp.*": "fp8", "*.1.mlp.*": "baseline"})
    config = exported(language_model("mistral").model, recipe, tmp_path)
    layers = ["0.self_attn.o_proj", "0.mlp.gate_up_proj", "1.mlp.down_proj"]
    assert [served_as(config, f"model.layers.{layer}") for layer in layers] == ["int4", "float8", "float"]


def test_a_compressed_head_is_a_target_by_name(tmp_path):
    config = exported(language_model("llama"), "int4:protect=false", tmp_path)
    assert served_as(config, "lm_head", kind="ParallelLMHead") == "int4"


@pytest.mark.parametrize(("family", "block"), [("Qwen3Moe", "mlp"), ("Mixtral", "block_sparse_moe")])
@pytest.mark.parametrize(
    ("variant", "held"), [("fp8:exclude=*.experts.*", "float"), ("int4:group=32", "int4")]
)
def test_experts_and_routers_are_found(tmp_path, family, block, variant, held):
    config = exported(todays_model(family), variant, tmp_path)
    for role in ("gate", "up", "down"):
        assert served_as(config, f"model.layers.1.{block}.experts.0.{role}_proj", kind="FusedMoE") == held
    assert served_as(config, f"model.layers.1.{block}.gate") == "float"


@pytest.mark.parametrize(
    ("family", "variant", "tolerance"),
    [
        ("Qwen3Moe", EXACT, 1e-5),
        ("Mixtral", "dense:rotate=false:smooth=false", 0.05),
        ("Llama4Text", EXACT, 1e-5),
    ],
)
def test_transformers_loads_float_experts_beside_compressed_layers(tmp_path, family, variant, tolerance):
    model = todays_model(family)
    exported(model, f"{variant}:exclude=*.experts.*", tmp_path)
    assert relative_error(logits(reloaded(model, tmp_path)), logits(model)) < tolerance


def test_float_experts_get_their_first_names_whatever_they_were_loaded_from(tmp_path):
    model = todays_model("Mixtral")
    model.save_pretrained(tmp_path / "float", save_original_format=False)
    exported(type(model).from_pretrained(tmp_path / "float"), "fp8:exclude=*.experts.*", tmp_path / "out")
    assert "model.layers.1.block_sparse_moe.experts.3.w2.weight" in load_file(
        tmp_path / "out/model.safetensors"
    )


def test_a_float_layer_does_not_hide_one_whose_name_contains_its_own(tmp_path):
    model = language_model("llama")
    model.model.layers[0].mlp.gate = torch.nn.Linear(8, 8)
    config = exported(model, "int4:exclude=*.gate", tmp_path)
    assert [served_as(config, f"model.layers.0.mlp.{role}") for role in ("gate", "gate_up_proj")] == [
        "float",
        "int4",
    ]


def test_unused_tensors_are_kept_and_served_as_floats(tmp_path):
    todays_model("Qwen3Moe").save_pretrained(tmp_path / "float")
    tensors = load_file(tmp_path / "float/model.safetensors")
    drafter = {
        key.replace("model.", "mtp."): each + 1 for key, each in tensors.items() if ".layers.0." in key
    }
    save_file(tensors | drafter, tmp_path / "float/model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    config, written = (
        exported(model, "int4:group=32", tmp_path / "out"),
        load_file(tmp_path / "out/model.safetensors"),
    )
    torch.testing.assert_close({key: written[key] for key in drafter}, drafter, rtol=0, atol=0)
    for layer in ("self_attn.qkv_proj", "mlp.experts.0.gate_proj"):
        assert [served_as(config, f"{part}.layers.0.{layer}") for part in ("mtp", "model")] == [
            "float",
            "int4",
        ]


@pytest.mark.parametrize("variant", [EXACT, f"{EXACT}:protect=false"])
def test_a_head_that_was_tuned_apart_from_its_table_is_kept(tmp_path, variant):
    model = language_model("llama", tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    assert exported(model, variant, tmp_path)["tie_word_embeddings"] is False
    assert relative_error(logits(reloaded(model, tmp_path)), logits(model)) < 1e-5


def test_tensors_that_are_shared_by_hand_are_written_under_each_name(tmp_path):
    model = language_model("llama")
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.layers[1].input_layernorm = model.model.layers[0].input_layernorm
    exported(model, EXACT, tmp_path)
    assert relative_error(logits(reloaded(model, tmp_path)), logits(model)) < 1e-5


def test_an_encoder_decoder_keeps_a_tuned_head(tmp_path):
    model = small_model("bart")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    exported(model, EXACT, tmp_path)
    inputs = inputs_for(model)
    assert relative_error(output_of(reloaded(model, tmp_path), inputs), output_of(model, inputs)) < 1e-5


def test_a_model_that_its_configuration_does_not_describe_is_refused(tmp_path):
    model = language_model("llama")
    del model.model.layers[1]
    with pytest.raises(qplug.UsageError, match=r"asks for 'model\.layers\.1\..*make model\.config describe"):
        exported(model, "int4", tmp_path)
    model.config.num_hidden_layers = 1
    qplug.export(model, tmp_path, "compressed-tensors")
    assert len(reloaded(model, tmp_path).model.layers) == 1
