"""Every tensor of a model and of its source is in what is saved or exported."""

import copy
import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_transformers import small_model

import qplug
from qplug.checkpoint.unused_tensors import unused_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*no smaller")
TOKENS = torch.arange(4, 20)[None]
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
    loaded = copy.deepcopy(qplug.load(tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    qplug.save(pickle.loads(pickle.dumps(loaded)), tmp_path / "second")
    torch.testing.assert_close({key: stored(tmp_path / "second")[key] for key in DRAFTER}, DRAFTER)
    qplug.save(model, tmp_path / "second", companions={"unused_tensors": {}})
    assert not stored(tmp_path / "second").keys() & DRAFTER.keys()


def test_parts_that_the_user_left_out_stay_out(tmp_path):
    source = source_with(tmp_path, small_model("llama"), DRAFTER)
    body = transformers.AutoModel.from_pretrained(source, num_hidden_layers=1)
    assert unused_tensors(body).keys() == DRAFTER.keys()
    assert not unused_tensors(transformers.AutoModel.from_config(body.config))
