"""AutoGPTQ's, AutoAWQ's, FP8 and MXFP4 folders load with their codes as they are, and damaged ones do not."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from expert_models import EXPERTS, todays_model
from language_models import language_model
from packed_checkpoints import (
    assert_same_weights,
    change_config,
    change_tensors,
    is_projection,
    logits,
    save_tensors,
    variants_in,
    write_awq,
    write_block_fp8,
    write_gptq,
)
from safetensors.torch import load_file

import qplug

DOWN = "model.layers.1.mlp.down_proj"


def llama(family="Llama", **changes):
    return language_model(
        family, **{"hidden_size": 64, "intermediate_size": 160, "num_key_value_heads": 2} | changes
    )


def assert_runs_alike(model, expected):
    assert_same_weights(model, expected)
    found, wanted = logits(model), logits(expected)
    # The CPU's kernel rounds its inputs.
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize(
    ("bits", "group", "symmetric", "act_order", "layout", "backend"),
    [
        (2, 32, False, False, "gptq", "int2"),
        (3, 32, False, True, "gptq", "int3"),
        (4, 64, True, True, "gptq", "int4"),
        (4, -1, False, False, "gptq_v2", "int4"),
        (4, 128, True, False, "gptq", "int4"),
        (5, 16, True, False, "gptq_v2", "int5"),
        (6, 32, False, False, "gptq_v2", "int6"),
        (8, 32, False, True, "gptq", "int8-weights"),
    ],
)
def test_gptq_keeps_its_weights_through_a_save_and_a_pickle(
    tmp_path, bits, group, symmetric, act_order, layout, backend
):
    expected = write_gptq(llama("Qwen2"), tmp_path / "theirs", bits, group, symmetric, act_order, layout)
    model = qplug.load(tmp_path / "theirs")
    assert variants_in(model) == {backend}
    assert_runs_alike(model, expected)
    qplug.save(model, tmp_path / "ours")
    for again in (qplug.load(tmp_path / "ours"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(logits(again), logits(model))


def test_awq(tmp_path):
    expected = write_awq(llama(), tmp_path)
    assert_runs_alike(model := qplug.load(tmp_path), expected)
    assert model.get_submodule(DOWN).format == qplug.WeightFormat(range(-8, 8), 32, zero_point=True)


@pytest.mark.parametrize("family", sorted(EXPERTS.keys() - {"Ergo", "GptOss", "Llama4Text"}))
def test_experts_are_found_by_the_conversion_rules(tmp_path, family):
    def wanted(name, weight):
        return is_projection(name, weight) and len(weight) % 8 == 0

    expected = write_gptq(todays_model(family), tmp_path, act_order=family == "Mixtral", wanted=wanted)
    model = qplug.load(tmp_path)
    assert_runs_alike(model, expected)
    assert isinstance(model.get_submodule("model.layers.1.mlp.experts.3.gate_up_proj"), qplug.QuantizedLinear)


@pytest.mark.parametrize("packed", ["self_attn", "experts.2."])
def test_experts_may_be_float_all_or_in_part(tmp_path, packed):
    expected = write_gptq(
        todays_model("Qwen3Moe"), tmp_path, wanted=lambda name, each: packed in name and each.ndim == 2
    )
    model = qplug.load(tmp_path)
    assert_runs_alike(model, expected)
    assert hasattr(model.model.layers[0].mlp.experts, "down_proj") == (packed == "self_attn")


def test_block_fp8(tmp_path):
    expected = write_block_fp8(todays_model("Qwen3Moe", hidden_size=192, moe_intermediate_size=128), tmp_path)
    assert_same_weights(model := qplug.load(tmp_path), expected)
    assert variants_in(model) == {"fp8"}
    assert (logits(model) - logits(expected)).norm() < 0.2 * logits(expected).norm()


def test_fp8_experts_in_stacks(tmp_path):
    expected = todays_model("Qwen3Moe", hidden_size=128, moe_intermediate_size=128)
    expected.save_pretrained(tmp_path, save_original_format=False)

    def pack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = values = (tensors[name] * 500).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales = torch.rand(len(values), values.shape[1] // 128, 1) / 500
            expected.get_parameter(name).data = values.float() * scales.repeat_interleave(128, 1)

    change_tensors(tmp_path, pack)
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_same_weights(model := qplug.load(tmp_path), expected)
    assert variants_in(model) == {"fp8"}


def test_gptqmodels_exceptions_hold_for_their_layers(tmp_path):
    expected = write_gptq(
        llama(), tmp_path, bits=8, group=16, wanted=lambda name, _: name == f"{DOWN}.weight"
    )
    dynamic = {"-:.*mlp": {}, r"+:.*\.1\..*down_proj": {"bits": 8, "group_size": 16}}
    change_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4, "dynamic": dynamic})
    assert_same_weights(qplug.load(tmp_path), expected)


def test_gpt_oss_mxfp4_is_what_transformers_decodes(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = todays_model("GptOss")
    expected.save_pretrained(tmp_path)

    def pack(tensors):
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            experts, features, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, features // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected.get_parameter(name).data = convert_moe_packed_tensors(
                blocks, scales, dtype=torch.float32
            )

    change_tensors(tmp_path, pack)
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_runs_alike(model := qplug.load(tmp_path), expected)
    assert variants_in(model) == {"mxfp4"}

    change_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(qplug.CheckpointError, match=r"lacks 'model.layers.1.mlp.experts.down_proj_scales'"):
        qplug.load(tmp_path)


def test_a_tied_table_and_its_head_are_one_layer(tmp_path):
    expected = write_gptq(
        llama(tie_word_embeddings=True), tmp_path / "theirs", wanted=lambda _, each: each.ndim == 2
    )
    model = qplug.load(tmp_path / "theirs")
    assert model.lm_head is model.model.embed_tokens.rows
    assert_runs_alike(model, expected)
    qplug.save(model, tmp_path / "ours")
    assert torch.equal(logits(qplug.load(tmp_path / "ours")), logits(model))


def test_an_old_autogptq_folder_with_its_own_file_names_and_zero_biases(tmp_path):
    expected = write_gptq(llama(), tmp_path)
    change_tensors(tmp_path, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(64)}))
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    change_config(tmp_path, quantization_config=None)
    (tmp_path / "quantize_config.json").write_text(
        json.dumps({k: v for k, v in settings.items() if k != "quant_method"})
    )
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_same_weights(qplug.load(tmp_path), expected)


def test_shards_and_a_dtype(tmp_path):
    expected = write_awq(llama(), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_tensors(tmp_path, {name: tensors[name] for name in files if files[name] == file})
        (tmp_path / "model.safetensors").rename(tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    model = qplug.load(tmp_path, dtype=torch.bfloat16)
    assert logits(model).dtype == torch.bfloat16
    assert torch.equal(model.get_submodule(DOWN).dequantize(), expected.get_submodule(DOWN).weight)


def test_no_code_of_a_checkpoint_runs(tmp_path):
    expected = write_awq(llama(), tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(
        tmp_path, auto_map=own, attn_implementation="someone/kernel", experts_implementation="sonicmoe"
    )
    assert_runs_alike(qplug.load(tmp_path), expected)
    change_config(tmp_path, model_type="own", architectures=["Model"])
    with pytest.raises(qplug.CheckpointError, match="custom code"):
        qplug.load(tmp_path)


def put(role, change):
    return lambda tensors: tensors.update({f"{DOWN}.{role}": change(tensors.get(f"{DOWN}.{role}"))})


DAMAGES = {
    "no scales": (lambda tensors: tensors.pop(f"{DOWN}.scales"), f'{DOWN}.weight.*"scales" is missing'),
    "no codes": (lambda tensors: tensors.pop(f"{DOWN}.qweight"), f'{DOWN}.weight.*"qweight" is missing'),
    "no order": (lambda tensors: tensors.pop(f"{DOWN}.g_idx"), f'{DOWN}.weight.*"g_idx" is missing'),
    "no norm": (lambda tensors: tensors.pop("model.norm.weight"), "lacks 'model.norm.weight'"),
    "short codes": (put("qweight", lambda each: each[:-4]), f"{DOWN}.weight"),
    "float codes": (
        put("qweight", lambda each: each.float()),
        f'{DOWN}.weight.*"qweight" must be torch.int32',
    ),
    "NaN scales": (put("scales", lambda each: each * torch.nan), f"scales of '{DOWN}.weight' hold NaN"),
    "uneven groups": (put("g_idx", lambda each: each * 0), f'{DOWN}.weight.*"g_idx" does not put 32 columns'),
    "a stray bias": (put("bias", lambda _: torch.ones(64)), f"no place for '{DOWN}.bias'"),
    "a cache's scale": (put("k_scale", lambda _: torch.ones(1)), f"no place for '{DOWN}.k_scale'"),
    "a short norm": (
        lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}),
        r"'model.norm.weight' has the shape \[3\]",
    ),
    "FP8 with no scales": (
        lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].to(torch.float8_e4m3fn)}),
        "'lm_head.weight' is torch.float8_e4m3fn, but the checkpoint has no scales",
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_folder_names_the_tensor(tmp_path, damage):
    change, message = DAMAGES[damage]
    write_gptq(llama(), tmp_path, act_order=True)
    change_tensors(tmp_path, change)
    with pytest.raises(qplug.CheckpointError, match=message):
        qplug.load(tmp_path)


def test_a_truncated_file_and_a_missing_expert(tmp_path):
    write_gptq(todays_model("Mixtral"), tmp_path)
    change_tensors(
        tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "experts.3.w2" in name]
    )
    with pytest.raises(qplug.CheckpointError, match=r"lacks 'model.layers.0.mlp.experts.3.down_proj.weight'"):
        qplug.load(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(qplug.CheckpointError, match=r"model.safetensors is missing or damaged"):
        qplug.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "layout 'marlin'"),
        ({"quant_method": "gptq", "bits": 9}, "bits=9"),
        ({"quant_method": "awq", "version": "gemv"}, "layout 'gemv'"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme 'static'"),
        ({"quant_method": "squeeze"}, "'squeeze', which no installed plugin reads"),
    ],
)
def test_an_unknown_scheme_is_named(tmp_path, settings, message):
    write_gptq(llama(), tmp_path)
    change_config(tmp_path, quantization_config=settings)
    with pytest.raises(qplug.CheckpointError, match=message):
        qplug.load(tmp_path)


def test_rules_that_split_a_weight_keep_its_codes(tmp_path):
    """This family's checkpoints join the layers that the model has apart."""
    from small_transformers import small_model

    expected = write_gptq(small_model("hrm_text", "CAUSAL_LM"), tmp_path)
    assert any("gqkv_proj.qweight" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_same_weights(model := qplug.load(tmp_path), expected)
    gates = [each for name, each in model.named_modules() if name.endswith("gate_proj")]
    assert gates and all(isinstance(each, qplug.QuantizedLinear) for each in gates)


def test_codes_that_no_layer_takes_are_decoded_with_a_warning(tmp_path):
    source = todays_model("Qwen3Moe", num_experts=8)
    expected = write_gptq(source, tmp_path, wanted=lambda name, _: name.endswith("mlp.gate.weight"))
    with pytest.warns(
        UserWarning, match=r"2 compressed tensors, such as 'model.layers.0.mlp.gate.weight', were decoded"
    ):
        assert_same_weights(qplug.load(tmp_path), expected)


def test_gpt2_has_its_weights_transposed(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    source = transformers.GPT2LMHeadModel(config).eval()
    # Square, so that the packed layer fits in either sense.
    expected = write_gptq(source, tmp_path, wanted=lambda name, _: name.endswith("attn.c_proj.weight"))
    layer = expected.transformer.h[0].attn.c_proj
    layer.weight.data = layer.weight.data.T.contiguous()
    assert (logits(qplug.load(tmp_path)) - logits(expected)).norm() < 0.02 * logits(expected).norm()
