"""Exports are read by transformers with the real `compressed-tensors` package."""

import json
import subprocess
import sys

import pytest
import tiny_models
import torch
import transformers
from command_line import Project, rows
from expert_models import logits, todays_model
from exports import decoded_copy
from language_models import language_model
from pretrained_folders import CHARACTERS, build, character_tokenizer, tiny_transformer
from safetensors.torch import load_file

import qplug
from qplug.checkpoint.exporting import settle_variant
from qplug.registry import FORMATS, load_plugin
from qplug.variants.recipe import Recipe

FORMAT = "compressed-tensors"
TOKENS = torch.arange(2, 66).view(2, 32)


def compressed(variant, family="llama", **changes):
    model = language_model(family, **changes)
    qplug.quantize(model, variant, [torch.randint(96, (8, 64))])
    return model


@pytest.mark.parametrize(
    ("variant", "family", "changes", "tolerance"),
    [
        ("int4:kernel=reference", "llama", {}, 1e-5),
        ("int4:group=32:exclude=*.1.mlp.*:kernel=reference", "llama3 scaling", {}, 1e-5),
        ("int4:protect=false:kernel=reference", "qwen3", {}, 1e-5),
        ("fp8", "qwen2", {}, 0.15),
        ("dense:rotate=false:smooth=false", "gemma3", {}, 0.05),
        ("dense:rotate=false:unsmoothed=*.o_proj", "qwen2", {}, 0.05),
        ("dense:rotate=false", "llama", {"num_key_value_heads": 4}, 0.05),
        (Recipe({"*": "int4", "*.mlp.*": "dense:rotate=false"}), "mistral", {}, 0.05),
    ],
)
@torch.no_grad()
def test_transformers_runs_it(tmp_path, variant, family, changes, tolerance):
    """With rounded inputs the two differ by that rounding, and otherwise not at all."""
    pytest.importorskip("compressed_tensors")
    model = compressed(variant, family, **changes)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    assert qplug.export(model, tmp_path, FORMAT) == tmp_path
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert tiny_models.relative_error(loaded(TOKENS).logits, model(TOKENS).logits) < tolerance


@pytest.mark.parametrize("heads", [2, 4])
@torch.no_grad()
def test_folding_keeps_the_codes_and_the_function(tmp_path, heads):
    model = compressed(
        "dense:rotate=false" if heads == 4 else "dense:rotate=false:unsmoothed=*.o_proj",
        num_key_value_heads=heads,
    )
    qplug.export(model, tmp_path, FORMAT)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_scale")]:
        name = key.removesuffix(".weight_scale")
        assert torch.equal(tensors[f"{name}.weight"], model.get_submodule(name).values)
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] * tensors.pop(key)
    folded = type(model)(model.config).eval()
    folded.load_state_dict(tensors)
    assert tiny_models.relative_error(folded(TOKENS).logits, decoded_copy(model)(TOKENS).logits) < 1e-5


@pytest.mark.parametrize(
    ("variant", "family", "changes", "message"),
    [
        ("sparse", "llama", {}, "is 2:4 sparse.*quantize as int4 or dense:rotate=false:unsm.* or fp8$"),
        ("dense", "llama", {}, "has rotated inputs.* as dense:rotate=false"),
        ("spqr", "llama", {}, "offers no codes.*quantize as int4"),
        ("dense:rotate=false", "llama", {}, r"o_proj' can take on.* as dense:.*unsmoothed=\*\.o_proj"),
        ("dense:rotate=false", "gemma3", {}, "as dense:.*smooth=false"),
        ("int4:embeddings=unrotated", "llama", {}, "embedding table.* as int4:embeddings=false$"),
        ("int4:exclude=*.k_proj", "llama", {}, "as one layer, but they differ.* as int4$"),
        (Recipe({"*": "int4", "*.up_proj": "fp8"}), "llama", {}, "as one layer"),
        ("int4", "llama", {"intermediate_size": 72}, r"do not divide.* as int4:exclude=\*\.down_proj$"),
    ],
)
def test_what_it_cannot_hold_is_refused_with_what_would_work(tmp_path, variant, family, changes, message):
    with pytest.raises(qplug.FormatError, match=message):
        qplug.export(compressed(variant, family, **changes), tmp_path / "out", FORMAT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "message"), [(tiny_models.gpt2, "Conv1D"), (tiny_models.mlp, "holds transformers models")]
)
def test_other_architectures_are_refused(tmp_path, make, message):
    model = make()
    qplug.quantize(model, "int4")
    with pytest.raises(qplug.UsageError, match=message):
        qplug.export(model, tmp_path, FORMAT)


@pytest.mark.parametrize(
    ("family", "variant", "settled"),
    [
        ("Mixtral", "int4:embeddings=true", "int4:embeddings=false:group=64"),
        ("Qwen2Moe", "int4", "int4:group=32"),
        ("Qwen3Moe", "int4", "int4:group=32"),
        ("DeepseekV3", "int4", "int4:group=32"),
        ("Qwen3Moe", "fp8", "fp8"),
    ],
)
def test_experts_are_held(tmp_path, family, variant, settled):
    pytest.importorskip("compressed_tensors")
    model = todays_model(family)
    assert settle_variant(load_plugin(FORMATS, FORMAT), variant, model, {}) == settled
    qplug.quantize(model, settled if variant == "fp8" else f"{settled}:kernel=reference")
    qplug.export(model, tmp_path, FORMAT)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert tiny_models.relative_error(logits(loaded), logits(model)) < (0.15 if variant == "fp8" else 1e-5)


@pytest.mark.parametrize(
    ("family", "variant", "message"),
    [
        ("Mixtral", "int4:exclude=*.experts.0.*", "all experts compressed, or none.* as int4:group=64$"),
        (
            "Qwen3Moe",
            Recipe({"*": "int4", "*.down_proj": "int3"}),
            "one scheme for all experts.* as int4:group=32$",
        ),
        ("Mixtral", "int4:exclude=*.layers.0.*", "all experts compressed, or none"),
    ],
)
def test_other_experts_are_refused(tmp_path, family, variant, message):
    model = todays_model(family)
    qplug.quantize(model, variant)
    with pytest.raises(qplug.FormatError, match=message):
        qplug.export(model, tmp_path, FORMAT)


def test_a_reloaded_mixtral_gets_its_first_names_back(tmp_path):
    model = todays_model("Mixtral")
    qplug.quantize(model, "int4")
    model.save_pretrained(tmp_path / "saved")
    qplug.export(type(model).from_pretrained(tmp_path / "saved"), tmp_path / "out", FORMAT)
    keys = load_file(tmp_path / "out" / "model.safetensors")
    assert {
        f"model.layers.1.block_sparse_moe.{key}" for key in ("gate.weight", "experts.3.w3.weight_packed")
    } <= set(keys)


def test_wrong_calls(tmp_path):
    with pytest.raises(qplug.UsageError, match="did you mean 'gguf'"):
        qplug.export(tiny_models.llama(), tmp_path, "guff")
    with pytest.raises(qplug.UsageError, match=r"call qplug\.quantize first"):
        qplug.export(tiny_models.llama(), tmp_path, FORMAT)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(qplug.UsageError, match="overwrites nothing"):
        qplug.export(compressed("fp8"), tmp_path, FORMAT)


def test_the_command_settles_the_options_and_says_so(tmp_path):
    project = Project(tmp_path)
    language_model("llama", vocab_size=len(CHARACTERS)).save_pretrained(tmp_path / "llama")
    character_tokenizer().save_pretrained(tmp_path / "llama")
    project.write("text.txt", "".join(map(str, range(2000))))
    line = f"quantize --model llama --seq-len 32 --calibration text.txt --export {FORMAT} --format json"
    done = project.call(f"{line} --backend dense --out out")
    assert done.returncode == 0, done.stderr
    assert any(
        "unsmoothed=*.o_proj in place of dense" in note for note in rows(done.stdout)["dense"]["notes"]
    )
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert (config["format"], config["ignore"]) == ("int-quantized", ["lm_head"])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("a") == [1, 14, 2]

    done = project.call(f"{line} --backend spqr --out other")
    assert (done.returncode, (tmp_path / "other").exists()) == (2, False)
    assert "has no scheme for spqr" in done.stderr


@torch.no_grad()
def test_an_encoder(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_transformer("bert").bert
    qplug.quantize(model, "int4:exclude=*.?.output.dense:kernel=reference")
    qplug.export(model, tmp_path, FORMAT)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert tiny_models.relative_error(loaded(TOKENS)[0], model(TOKENS)[0]) < 1e-5


WITHOUT_QPLUG = """
import sys, torch, transformers
sys.modules["qplug"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    torch.save(model(torch.load(sys.argv[1] + ".pt")).logits, sys.argv[1] + ".pt")
"""


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["int4:method=nearest:kernel=reference", "dense:rotate=false:unsmoothed=*.o_proj"]
)
@torch.no_grad()
def test_smollm2_without_qplug(tmp_path, shared_data, variant):
    texts = {
        "data": shared_data / "wikitext-eval.txt",
        "calibration": shared_data / "wikitext-calibration.txt",
    }
    workload = build(
        "HuggingFaceTB/SmolLM2-135M-Instruct", seq_len=512, samples=8, calibration_samples=32, **texts
    )
    model, tokens = workload.model, torch.cat([batch["input_ids"] for batch in workload.evaluation])
    reference = model(tokens).logits.log_softmax(-1)
    qplug.quantize(model, variant, workload.calibration)
    qplug.export(model, tmp_path / "out", FORMAT, companions=workload.companions)
    torch.save(tokens, tmp_path / "out.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_QPLUG, tmp_path / "out"], check=True)
    logits = torch.load(tmp_path / "out.pt")
    error = tiny_models.relative_error(logits, model(tokens).logits)
    kl = (reference.exp() * (reference - logits.log_softmax(-1))).sum(-1).mean().item()
    print(f"{variant}: relative error against ours {error:.2g}, KL from the float model {kl:.4f}")
    assert error < 1e-5 if variant.startswith("int4") else kl <= 0.02
