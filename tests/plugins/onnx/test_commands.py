"""The format and the runtime under the commands, and the files beside the graph."""

import json

import pytest
import torch
import transformers
from command_line import Project, values
from onnx_graphs import opened
from pretrained_folders import character_tokenizer, saved

import qplug
from qplug_onnx.companion_files import write_companions

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
CONVOLUTIONS = """
from torch import nn, randn

def build():
    middle = [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(256, 256)]
    return nn.Sequential(nn.Conv2d(3, 64, 1), *middle, nn.Linear(256, 4)).eval(), (randn(1, 3, 6, 6),)
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("model.py", CONVOLUTIONS)
    return project


def encoder():
    return transformers.BertModel(transformers.BertConfig(vocab_size=128, **SIZES))


def test_a_backend_without_an_operator_is_refused_before_any_work(project):
    done = project.call("quantize --model model.py:build --backend fp8 --export onnx --out out")
    assert done.returncode == 2
    assert "onnx has no operator for fp8; quantize as dense" in done.stderr
    assert not (project.folder / "out").exists()


def test_the_tokenizer_is_spelled_for_transformers_4_and_still_loads(tmp_path):
    tokenizer = character_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<query>"]})
    write_companions(encoder(), {"tokenizer": tokenizer}, tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<query>"]
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert loaded("<query>a") == tokenizer("<query>a")
    assert loaded.all_special_tokens == tokenizer.all_special_tokens


@pytest.mark.extended
def test_a_sentence_transformer_keeps_its_modules_and_prompts(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    saved(tmp_path / "source", encoder(), character_tokenizer())
    model = SentenceTransformer(str(tmp_path / "source"), prompts={"query": "q: "}, device="cpu")
    model.append(Dense(128, 64))
    qplug.quantize(model[0], "dense")
    out = qplug.export(model, tmp_path / "out", "onnx")
    types = [each["type"] for each in json.loads((out / "modules.json").read_text())]
    assert types == [f"sentence_transformers.models.{each}" for each in ("Transformer", "Pooling", "Dense")]
    assert json.loads((out / "config_sentence_transformers.json").read_text())["prompts"]["query"] == "q: "
    assert [each.relative_to(out).parts[0] for each in out.rglob("*.safetensors")] == ["2_Dense"]
    assert json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"] != "TokenizersBackend"
    assert list(opened(out).shapes) == ["input_ids", "attention_mask"]


@pytest.mark.extended
def test_a_module_of_ones_own_is_measured_in_onnx_runtime(project):
    done = project.call("run --model model.py:build --runtime onnxruntime --backends dense --format json")
    baseline, dense = (values(each) for each in json.loads(done.stdout)["results"])
    assert baseline["rel_error"] < 1e-5 < dense["rel_error"] < 0.03
    assert dense["disk_bytes"] < 0.35 * baseline["disk_bytes"]


@pytest.mark.extended
def test_tune_keeps_an_export_with_convolutions_within_its_size(project):
    done = project.call("tune --model model.py:build --export onnx --max-size 0.35MB --out out")
    assert done.returncode == 0, done.stderr
    assert (project.folder / "out/onnx/model.onnx").stat().st_size < 350_000
    assert opened(project.folder / "out")(input=torch.ones(3, 3, 6, 6))["output"].shape == (3, 4)
