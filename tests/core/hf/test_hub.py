"""Pushing to the hub and loading from it do as saving to a folder and loading from one do."""

import json
import socket

import diffusers
import huggingface_hub
import pytest
import tiny_models
import torch
import transformers
from fake_hub import FakeHub
from huggingface_hub.utils._http import default_client_factory
from small_transformers import TOKENS

import qplug
from qplug.checkpoint.unused_tensors import keep, unused_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*no smaller")
NAME = "someone/model"
from_hub = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def refuse(*_, **__):
        pytest.fail("a request went past the fake hub")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    settings = {"CACHE": str(tmp_path / "cache"), "OFFLINE": False, "DISABLE_XET": True}
    for name, value in (settings | {"DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(huggingface_hub.constants, f"HF_HUB_{name}", value)
    fake = FakeHub()
    huggingface_hub.set_client_factory(fake.client)
    yield fake
    huggingface_hub.set_client_factory(default_client_factory)


def compressed(model):
    qplug.quantize(model, "fp8")
    return model


@torch.no_grad()
def are_equal(loaded, model):
    return torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def edit(hub, name, **changes):
    hub.commit(hub.files() | {name: json.dumps(json.loads(hub.files()[name]) | changes).encode()})


def test_a_push_replaces_the_model_in_one_commit_and_keeps_the_other_files(hub):
    hub.commit({"model.safetensors": b"float", "tokenizer.json": b"mine", "README.md": b"My own card"})
    model = compressed(tiny_models.llama())
    model.push_to_hub(NAME, max_shard_size="20KB", tags="small")
    files = hub.files()
    assert len(hub.commits) == 3 and "model.safetensors" not in files and files["tokenizer.json"] == b"mine"
    assert b"My own card" in files["README.md"] and b"- small" in files["README.md"]
    assert are_equal(from_hub(NAME), model) and are_equal(qplug.load(NAME), model)


def test_saving_with_a_push_uploads_what_was_saved(hub, tmp_path):
    model, other = (compressed(tiny_models.llama()) for _ in range(2))
    model.save_pretrained(tmp_path / "out", state_dict=other.state_dict(), push_to_hub=True, repo_id=NAME)
    assert are_equal(from_hub(NAME), other)
    assert hub.files().keys() == {"README.md", *(path.name for path in (tmp_path / "out").iterdir())}


def test_a_push_that_would_spoil_another_save_is_refused(hub, tmp_path):
    model = compressed(tiny_models.llama())
    model.push_to_hub(NAME)
    with pytest.raises(qplug.CheckpointError, match=f"^{NAME} holds another save"):
        model.save_pretrained(tmp_path / "out", variant="small", push_to_hub=True, repo_id=NAME)
    assert len(hub.commits) == 2


def test_an_altered_configuration_is_refused_at_the_revision_that_has_it(hub):
    model = compressed(tiny_models.llama())
    for revision in (None, "kept"):
        model.push_to_hub(NAME, revision=revision)
    edit(hub, "config.json", hidden_act="relu")
    for load in (from_hub, type(model).from_pretrained):
        with pytest.raises(qplug.CheckpointError, match=r"config\.json .*altered"):
            load(NAME)
    assert are_equal(from_hub(NAME, revision="kept"), model)
    assert are_equal(from_hub(NAME, revision="kept", local_files_only=True), model)
    hub.commit({name: data for name, data in hub.files().items() if name != "qplug.json"})
    assert from_hub(NAME).config.hidden_act == "relu"


def test_tensors_that_the_class_does_not_load_come_along(hub, tmp_path):
    model = compressed(tiny_models.llama())
    keep(model, {"mtp.weight": torch.arange(3.0)})
    model.push_to_hub(NAME)
    from_hub(NAME, cache_dir=tmp_path / "other").save_pretrained(tmp_path / "again")
    assert unused_tensors(qplug.load(tmp_path / "again"))["mtp.weight"].tolist() == [0, 1, 2]


def test_a_float_model_costs_no_further_request(hub, tmp_path):
    tiny_models.llama().save_pretrained(tmp_path / "float")
    hub.commit({path.name: path.read_bytes() for path in (tmp_path / "float").iterdir()})
    from_hub(NAME, quantization_config=qplug.hf.QplugConfig("fp8"))
    assert not [request for request in hub.requests if "qplug" in request.url.path]


def test_a_pipeline_and_its_component(hub):
    def load_unet():
        return diffusers.UNet2DModel.from_pretrained(NAME, subfolder="unet")

    def load_pipeline():
        return diffusers.DiffusionPipeline.from_pretrained(NAME).unet

    pipeline = tiny_models.ddim_pipeline()
    compressed(pipeline.unet)
    pipeline.push_to_hub(NAME)
    for load in (load_pipeline, load_unet):
        torch.testing.assert_close(load().state_dict(), pipeline.unet.state_dict(), rtol=0, atol=0)
    for load in (load_pipeline, load_unet):
        edit(hub, "unet/config.json", norm_eps=0.5)
        with pytest.raises(qplug.CheckpointError, match=r"config\.json .*altered"):
            load()


def test_a_model_in_a_subfolder(hub):
    unet = compressed(tiny_models.ddim_pipeline().unet)
    unet.push_to_hub(NAME, subfolder="small")
    assert all(name.startswith("small/") for name in hub.files())
    edit(hub, "small/config.json", norm_eps=0.5)
    with pytest.raises(qplug.CheckpointError, match=r"config\.json .*altered"):
        type(unet).from_pretrained(NAME, subfolder="small")
