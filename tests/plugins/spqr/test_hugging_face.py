import copy
import json
import shutil

import pytest
import torch
import transformers
from pretrained_folders import character_tokenizer, tiny_transformer
from safetensors.torch import load_file, save_file, save_model
from spqr_files import write_packed_file

import qplug
import qplug_spqr
from qplug_spqr.layer import SpqrLinear
from qplug_spqr.model_hooks import qplug_build_model

TOKENS = torch.arange(4, 24)[None]
LAYER = "model.layers.1.mlp.down_proj"


def quantized_llama(variant="spqr:layout=ptcsr", tied=False):
    torch.manual_seed(0)
    model = tiny_transformer("llama").half().float()
    if tied:
        model.config.tie_word_embeddings = True
        model.lm_head.weight = model.model.embed_tokens.weight
    qplug.quantize(model, variant, [TOKENS])
    return model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model, folder = quantized_llama(), tmp_path_factory.mktemp("spqr")
    qplug_spqr.save_pretrained(model, folder, tokenizer=character_tokenizer())
    return model, folder


@pytest.fixture
def model(original):
    return original[0]


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "copy")


def build(folder):
    return qplug_build_model(str(folder), torch.device("cpu"), torch.float32, qplug.Settings(seq_len=16))


def assert_same_logits(one, other):
    # The rotary frequencies of a model that went through FP16 are rounded, and those of a loaded one are not.
    torch.testing.assert_close(one(TOKENS).logits, other(TOKENS).logits, atol=5e-3, rtol=0)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_what_is_written_is_what_transformers_looks_for(folder, model):
    from transformers import SpQRConfig
    from transformers.quantizers.quantizers_utils import should_convert_module

    config = SpQRConfig(**json.loads((folder / "config.json").read_text())["quantization_config"])
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            assert should_convert_module(name, config.modules_to_not_convert) == isinstance(
                module, SpqrLinear
            )
    assert len(config.shapes) == 4 * 14
    assert all(len(tensors[key.removesuffix(".shape")]) == size for key, size in config.shapes.items())
    assert "lm_head.weight" in config.modules_to_not_convert
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float16, torch.int32, torch.int64}


LINEAR = {"rope_type": "linear", "factor": 8.0}
LONG = {"short_factor": [1.5] * 4, "long_factor": [3.0] * 4}


@pytest.mark.parametrize(
    ("family", "rope", "expected"),
    [
        ("llama", {"rope_theta": 5e5}, {"rope_theta": 5e5, "rope_scaling": None}),
        ("qwen3", LINEAR | {"rope_theta": 1e6}, {"rope_theta": 1e6, "rope_scaling": LINEAR}),
        (
            "phi3",
            LONG | {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
            {"rope_theta": 500, "partial_rotary_factor": 0.5, "rope_scaling": LONG | {"type": "longrope"}},
        ),
        (
            "gemma3_text",
            {"full_attention": LINEAR | {"rope_theta": 3e5}, "sliding_attention": {"rope_theta": 50.0}},
            {"rope_theta": 3e5, "rope_local_base_freq": 50, "rope_scaling": LINEAR},
        ),
        (
            "gpt_neox",
            {"rope_theta": 99.0, "partial_rotary_factor": 0.5},
            {"rotary_emb_base": 99, "rotary_pct": 0.5, "rope_scaling": None},
        ),
    ],
)
def test_rotary_settings_are_written_for_transformers_4_and_read_back(family, rope, expected, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "attention_bias": False}
    if family == "gemma3_text":
        heads["layer_types"] = list(rope)
    config = transformers.AutoConfig.for_model(
        family, rope_parameters=copy.deepcopy(rope), pad_token_id=0, **sizes, **heads
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    qplug.quantize(model, "spqr:protect=false:include=*.0.*att*")
    before = config.to_dict()
    qplug_spqr.save_pretrained(model, tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert {key: written[key] for key in expected} == expected
    assert config.to_dict() == before
    loaded = qplug_spqr.load_pretrained(tmp_path, dtype=torch.float32)
    ours, theirs = (dict(each.base_model.rotary_emb.named_buffers()) for each in (loaded, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("load", [lambda folder: build(folder).model, qplug_spqr.load_pretrained])
def test_tensors_that_safetensors_stored_under_another_name_are_found(load, tmp_path):
    model = quantized_llama("spqr:include=*mlp*", tied=True)
    qplug_spqr.save_pretrained(model, tmp_path)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.in_perm = mlp.gate_proj.in_perm
    save_model(model, tmp_path / "model.safetensors", {"format": "pt"})
    stored = load_file(tmp_path / "model.safetensors")
    assert not stored.keys() & {"model.embed_tokens.weight", "model.layers.0.mlp.up_proj.in_perm"}
    loaded = load(tmp_path).float()
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_logits(loaded, model)


def test_as_a_model_the_baseline_is_decoded_and_spqr_keeps_the_stored_layers(folder, model):
    workload = build(folder)
    assert type(workload.model.get_submodule(LAYER)) is torch.nn.Linear
    assert_same_logits(workload.model, model)
    assert "tokenizer" in workload.companions
    assert "the baseline is its weights decoded" in workload.warnings[0]

    summary = qplug.quantize(workload.model, "spqr:layout=ptcsr", lambda: pytest.fail("needs no calibration"))
    assert (len(summary.quantized), summary.notes) == (14, ())
    torch.testing.assert_close(workload.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_sharded_checkpoint_with_the_reference_exporters_config(folder, model):
    edit_config(folder, lambda config: config.update(architectures=[], dtype=None, torch_dtype=None))
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({key: tensors[key] for key in tensors if shards[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_logits(qplug_spqr.load_pretrained(folder, dtype=torch.float32), model)


def test_a_tied_and_partly_quantized_model_goes_on_to_qplugs_own_format(tmp_path):
    model = quantized_llama("spqr:include=*mlp*", tied=True)
    qplug_spqr.save_pretrained(model, tmp_path / "hub")
    loaded = qplug_spqr.load_pretrained(tmp_path / "hub", dtype=torch.float32)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert sum(isinstance(module, SpqrLinear) for module in loaded.modules()) == 6
    qplug.save(loaded, tmp_path / "ours")
    assert_same_logits(qplug.load(tmp_path / "ours"), model)


def test_a_folder_of_per_layer_files_is_a_model_once_it_has_a_config(tmp_path, model):
    folder = tmp_path / "layers"
    for name, layer in model.model.layers.named_modules():
        if isinstance(layer, SpqrLinear):
            write_packed_file(folder / name.replace(".", "/", 1), layer.packed)
    torch.save(dict(model.named_parameters()), folder / "not_quantized_weights.pt")
    with pytest.raises(qplug.CheckpointError, match=r"copy config\.json and the tokenizer"):
        build(folder)
    model.config.save_pretrained(folder)
    assert_same_logits(build(folder).model, model)


def test_other_models_are_left_to_other_plugins(folder):
    edit_config(folder, lambda config: config.pop("quantization_config"))
    assert [build(ref) for ref in (folder, "unet", "some/where/model.py:build")] == [None] * 3


@pytest.mark.parametrize("load", [build, qplug_spqr.load_pretrained])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors[f"{LAYER}.in_perm"].zero_(), f"{LAYER}.*in_perm is no permutation"),
        (lambda tensors: tensors.pop(f"{LAYER}.col_vals"), "col_vals is missing"),
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "no place for its tensor stray"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folder, load, damage, message):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(qplug.CheckpointError, match=message):
        load(folder)


def test_other_bit_widths_are_refused(folder):
    edit_config(folder, lambda config: config["quantization_config"].update(bits=4))
    with pytest.raises(qplug.CheckpointError, match="its bits is 4"):
        build(folder)


def test_writing_refuses_what_it_would_lose(folder, model, tmp_path):
    with pytest.raises(qplug.CheckpointError, match="not empty"):
        qplug_spqr.save_pretrained(model, folder)
    biased, mixed = tiny_transformer("gpt2"), quantized_llama("spqr:include=*mlp*")
    qplug.quantize(biased, "spqr")
    qplug.quantize(mixed, "dense")
    for refused, message in (
        (biased, "a bias"),
        (mixed, "another backend"),
        (tiny_transformer("llama"), "no SpQR"),
    ):
        with pytest.raises(qplug.CheckpointError, match=message):
            qplug_spqr.save_pretrained(refused, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [folder]
