"""Runs the Python listings of the reference pages, with tiny models for the names that they take as given."""

import re
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from pretrained_folders import character_tokenizer, tiny_transformer

import qplug
import qplug_spqr

DOCS = Path(__file__).resolve().parents[1] / "docs"
# Recovery's steps are cut, and a GPU is not needed.
CHANGES = {r"recover=\d+": "recover=2", 'device="cuda"': 'device="cpu"'}
TOKENS = torch.arange(3, 35).view(2, 16)

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page, **given):
    """Runs a page's listings in order, and returns the names that they leave."""
    names = {"qplug": qplug, **given}
    listings = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    assert listings
    for listing in listings:
        for pattern, replacement in CHANGES.items():
            listing = re.sub(pattern, replacement, listing)
        exec(compile(listing, page, "exec"), names)
    return names


def is_compressed(model):
    return any(isinstance(layer, qplug.QuantizedLinear) for layer in model.modules())


def test_bsr():
    names = run("backends/bsr.md")
    input = torch.randn(4, 128)
    torch.testing.assert_close(names["layer"](input), names["linear"](input))
    assert names["layer"].packed.sparsity == 0.75 and names["tensor"].layout == torch.sparse_bsr


def test_spqr():
    qplug.quantize(model := tiny_transformer("llama"), "spqr", [TOKENS])
    qplug_spqr.save_pretrained(model, "llama-spqr")
    names = run("backends/spqr.md", tokenizer=character_tokenizer())
    assert is_compressed(names["model"]) and Path("llama-spqr-hf/config.json").is_file()


def test_checkpoints():
    (model := tiny_transformer("llama")).save_pretrained("float")
    qplug.quantize(model, "int4:method=nearest")
    loader = {"AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    names = run(
        "reference/checkpoints.md", model=model, tokenizer=character_tokenizer(), name="float", **loader
    )
    assert is_compressed(names["model"]) and names["tokenizer"].encode("a")


def test_graphs():
    model, pipeline = tiny_models.llama(), tiny_models.ddim_pipeline()
    image, inputs = tiny_models.sample(pipeline), {"input_ids": TOKENS[:1]}
    names = run("reference/graphs.md", model=model, pipeline=pipeline, inputs=inputs)
    assert torch.equal(names["tokens"][:, :20], model.generate(**inputs, max_length=20))
    assert torch.equal(tiny_models.sample(pipeline), image)


def test_models():
    things = tiny_models.mlp(), list(torch.randn(2, 4, 64)), [torch.arange(4)] * 2, [torch.randn(32, 64)]
    workload = run("reference/models.md", load_my_things=lambda: things)["build"]()
    assert workload.task == "classifier" and workload.calibration().batches is things[3]


def test_quantizing():
    names = run("reference/quantizing.md", model=tiny_models.mlp(640), batches=[torch.randn(32, 640)])
    assert names["summary"].quantized == ["0"]


def test_recovery():
    model, pipeline = tiny_models.llama(), tiny_models.ddim_pipeline()
    run("reference/recovery.md", language_model=model, pipeline=pipeline)
    assert is_compressed(model) and is_compressed(pipeline.unet)
