"""Every tensor of a model and of its source is in what is saved or exported."""

import copy
import pickle
import shutil

import pytest
import tiny_models
import torch
import transformers
from expert_models import logits, todays_model
from fake_backends import install_plugin
from safetensors.torch import load_file, save_file
from small_transformers import small_model
from torch import nn

import qplug
from qplug.checkpoint.ties import true_ties
from qplug.checkpoint.unused_tensors import unused_tensors
from qplug.registry import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:.*no smaller")
DRAFTER = {"mtp.fc.weight": torch.randn(64, 128), "model.layers.2.eh_proj.weight": torch.randn(8, 8).half()}


def source_with(folder, model, further):
    model.save_pretrained(folder)
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | further, folder / "model.safetensors", {"format": "pt"})
    return folder


def stored(folder):
    return {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "llava"])
def test_tensors_that_the_class_does_not_load_go_from_save_to_save(tmp_path, model_type):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    original = small_model(model_type)
    model = type(original).from_pretrained(source_with(tmp_path / "float", original, DRAFTER | stale))
    qplug.quantize(model, "fp8")
    torch.testing.assert_close(unused_tensors(model), DRAFTER)
    qplug.save(model, tmp_path / "first")
    type(model).from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "first")
    loaded = copy.deepcopy(qplug.load(tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    qplug.save(pickle.loads(pickle.dumps(loaded)), tmp_path / "second")
    torch.testing.assert_close({key: stored(tmp_path / "second")[key] for key in DRAFTER}, DRAFTER)
    qplug.save(model, tmp_path / "second", companions={"unused_tensors": {}})
    assert not stored(tmp_path / "second").keys() & DRAFTER.keys()


def test_a_format_that_passes_over_them_is_found_out(tmp_path, monkeypatch):
    class Forgetful:
        @qplug.hookimpl
        def qplug_write_format(self, companions, destination):
            save_file(
                {"one": companions["unused_tensors"]["mtp.fc.weight"]}, destination / "model.safetensors"
            )

    install_plugin(monkeypatch, FORMATS, "forgetful", Forgetful())
    qplug.quantize(model := tiny_models.mlp(), "fp8")
    with pytest.warns(UserWarning, match=r"forgetful left out 1 tensors .*eh_proj"):
        qplug.export(model, tmp_path, "forgetful", companions={"unused_tensors": DRAFTER})


def test_parts_that_the_user_left_out_stay_out(tmp_path):
    source = source_with(tmp_path, small_model("llama"), DRAFTER)
    body = transformers.AutoModel.from_pretrained(source, num_hidden_layers=1)
    assert unused_tensors(body).keys() == DRAFTER.keys()
    assert not unused_tensors(transformers.AutoModel.from_config(body.config))


@pytest.mark.parametrize("variant", ["int4", "int4:embeddings=true", "int4:protect=false"])
def test_a_head_that_was_tuned_apart_from_its_table(tmp_path, variant):
    model = todays_model("Qwen3Moe")
    with true_ties(model):
        assert model.config.tie_word_embeddings
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    qplug.quantize(model, variant)
    with true_ties(model):
        assert not model.config.tie_word_embeddings
    assert model.config.tie_word_embeddings
    model.save_pretrained(tmp_path)
    for load in (qplug.load, type(model).from_pretrained):
        assert torch.equal(logits(load(tmp_path)), logits(model))


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.memory = nn.Linear(64, 64), nn.LSTM(64, 64)
        self.mean, self.fitted = torch.randn(64), None
        self.parts = [torch.randn(64), {"scale": (torch.randn(64), 2)}]

    def forward(self, input):
        hidden, _ = self.memory(self.layer(input - self.mean))
        return hidden * self.parts[0] * self.parts[1]["scale"][0] + self.fitted + self.late


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensors_in_plain_attributes(tmp_path, device):
    model, input = Unregistered().eval(), torch.randn(3, 64)
    model.fitted, model.late = torch.randn(2, 64)
    qplug.quantize(model, "int4")
    qplug.save(model, tmp_path)
    with torch.device(device):
        skeleton = Unregistered()
    assert torch.equal(qplug.load(tmp_path, skeleton)(input), model(input))


@pytest.mark.parametrize("when", ["before", "after", "undone"])
def test_fused_projections(tmp_path, when):
    import diffusers

    sizes = {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32, "num_layers": 2}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "caption_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(sample_size=8, pos_embed_max_size=8, **sizes, **heads).eval()
    inputs = torch.randn(1, 4, 8, 8), torch.randn(1, 5, 32), torch.randn(1, 32), torch.tensor([400])
    if when != "after":
        model.fuse_qkv_projections()
    if when == "undone":
        model.unfuse_qkv_projections()
    qplug.quantize(model, "fp8")
    if when == "after":
        model.fuse_qkv_projections()
    qplug.save(model, tmp_path)
    for load in (qplug.load, type(model).from_pretrained):
        assert torch.equal(load(tmp_path)(*inputs).sample, model(*inputs).sample)


def test_a_state_dict_is_what_is_saved(tmp_path):
    model = todays_model("Qwen3Moe")
    qplug.quantize(model, "fp8")
    state = {name: each.clone() for name, each in model.state_dict().items()}
    state |= {"model.norm.weight": torch.full((64,), 2.0), "value_head.weight": torch.ones(3)}
    model.save_pretrained(tmp_path, state_dict=state)
    loaded = qplug.load(tmp_path)
    torch.testing.assert_close({**loaded.state_dict(), **unused_tensors(loaded)}, state, rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    with pytest.raises(qplug.CheckpointError, match="state_dict= lacks"):
        model.save_pretrained(tmp_path, state_dict=todays_model("Qwen3Moe").state_dict())


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss", "Llama4Text"])
def test_an_adapter_on_stacked_experts(tmp_path, family, when):
    peft, model = pytest.importorskip("peft"), todays_model(family)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=4, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    donor = peft.get_peft_model(copy.deepcopy(model), lora).eval()
    donor.save_pretrained(tmp_path)
    expected, without = logits(donor), logits(model)
    if when == "before":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert len(qplug.quantize(model, "float:include=*experts*").quantized) == 16
    if when == "after":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert (
        tiny_models.relative_error(logits(model), expected)
        < tiny_models.relative_error(without, expected) / 10
    )
    with pytest.raises(qplug.UsageError, match="merge an adapter"):
        model.merge_adapter()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [-8, 8])
def test_resizing_a_compressed_table(tmp_path, tied, size):
    model = todays_model("Qwen3Moe", tie_word_embeddings=tied)
    qplug.quantize(model, "int4:embeddings=true:protect=false")
    tokens = model.config.vocab_size

    def first_rows():
        return [each.weight[: tokens - 8] for each in (model.model.embed_tokens, model.lm_head)]

    before = first_rows()
    assert model.resize_token_embeddings(tokens) is model.get_input_embeddings()
    with pytest.warns(UserWarning, match="float after resizing"):
        model.resize_token_embeddings(tokens + size, mean_resizing=False)
    assert logits(model).shape[-1] == tokens + size
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    torch.testing.assert_close(first_rows(), before, rtol=0, atol=0)
    for is_compressed_again in (False, True):
        if is_compressed_again:
            assert qplug.quantize(model, "int4:embeddings=true").quantized
        model.save_pretrained(tmp_path)
        for load in (qplug.load, type(model).from_pretrained):
            assert torch.equal(logits(load(tmp_path)), logits(model))
