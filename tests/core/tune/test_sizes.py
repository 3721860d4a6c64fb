"""Searches for a size or an export. Most run the worker's side in this process."""

import json
import random
import re
import string
from pathlib import Path

import exports
import fragile_model
import pytest
import torch
import two_towers
from command_line import Project
from fake_backends import PlainInt8, install_backend
from language_models import language_model
from pretrained_folders import character_tokenizer, saved, tiny_pipeline, tiny_transformer

import qplug
from qplug.cli.tune import parse_size
from qplug.layers.label import compressed_layers
from qplug.report import read_report
from qplug.tune.goal import Goal, Limit, SizeLimit
from qplug.tune.job import Milestone
from qplug.tune.menu import Menu

FEW = ("int3", "int5", "int8-weights")
SMALL_DATA = {"seq_len": 32, "samples": 4, "calibration_samples": 8}


def within(size, export=None):
    return Goal(SizeLimit("disk_bytes", size), "size", export=export)


def within_bits(bits, export=None):
    return Goal(SizeLimit("bits_per_weight", bits), "size", export=export)


def model_bytes(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if not re.match(r"recipe|report|.*\.log", path.name))


def backends_in(out):
    return {
        name: each["backend"] for name, each in json.loads((out / "qplug.json").read_text())["layers"].items()
    }


def smallest(search, variants, export=None, **flags):
    with pytest.raises(qplug.UsageError, match="cannot be met") as refusal:
        search(variants, within(1000, export), **flags)
    return parse_size(str(refusal.value).rpartition(" ")[2])


@pytest.fixture
def text_model(tmp_path):
    """Saves a model with a tokenizer, and gives the flags for it."""

    def save(model, tokenizer=None):
        flags = {name: str(tmp_path / f"{name}.txt") for name in ("data", "calibration")}
        for seed, path in enumerate(flags.values()):
            Path(path).write_text("".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=2000)))
        folder = saved(tmp_path / "model", model, tokenizer or character_tokenizer())
        return flags | SMALL_DATA | {"model": str(folder)}

    return save


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("18GB", 18 * 10**9),
        ("4.35 mb", 4_350_000),
        ("1.5GiB", 3 * 2**29),
        ("700MiB", 700 * 2**20),
        ("77B", 77),
    ],
)
def test_sizes_are_read_exactly(text, count):
    assert parse_size(text) == count


def test_the_bits_go_to_the_layer_that_needs_them(search, tmp_path):
    rows, tuning, _ = search(FEW, within_bits(4.5))
    backends = backends_in(tmp_path / "out")
    assert len(backends) == 8
    assert backends[fragile_model.FRAGILE] == "int8-weights"
    assert 4.2 < rows["tuned"].metrics["bits_per_weight"].value <= 4.5
    assert (tuning.objective, tuning.metric, tuning.limit) == ("loss", "bits_per_weight", 4.5)
    assert tuning.worst_layers[0].layer == fragile_model.FRAGILE


def test_the_smallest_size_is_named_before_any_calibration_and_can_be_met(search, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("qplug.tune.search.calibration_for", pytest.fail)
        least = smallest(search, FEW)
        with pytest.raises(qplug.UsageError, match=r"--max-bits 3 cannot be met; the smallest .* is 3\.19$"):
            search(FEW, within_bits(3))
    rows, tuning, _ = search(FEW, within(least))
    assert 0.97 * least < model_bytes(tmp_path / "out") == rows["tuned"].metrics["disk_bytes"].value <= least
    assert len(tuning.attempts) == 1


@pytest.mark.extended
def test_the_command_refuses_a_size_in_one_line_and_leaves_no_folder(tmp_path):
    line = f"tune --model {fragile_model.__file__}:build --backends int4 --max-size 1kB --out out"
    finished = Project(tmp_path).run(line)
    assert finished.returncode == 2
    assert re.search(r"cannot be met; the smallest that can is [\d.]+kB\n$", finished.stderr)
    assert not (tmp_path / "out").exists()


def test_a_model_that_fits_is_left_as_it_is(search, tmp_path):
    _, tuning, _ = search(FEW, within(10**6))
    assert tuning.chosen == "baseline"
    assert backends_in(tmp_path / "out") == {}


def test_a_mix_that_comes_out_larger_than_counted_is_not_delivered(search, tmp_path, monkeypatch):
    count = Menu.size
    monkeypatch.setattr(Menu, "size", lambda menu, chosen: count(menu, chosen) - 10_000)
    _, tuning, _ = search(FEW, within(60_000))
    assert [each.endswith("within the limit") for each in tuning.attempts] == [False, True]
    assert 55_000 < model_bytes(tmp_path / "out") <= 60_000


def test_a_backend_that_offers_no_codes_is_judged_on_a_whole_model(search, tmp_path, monkeypatch):
    install_backend(monkeypatch, "plain", quantize_layer=lambda layer: PlainInt8(layer))
    search(("plain",), within(115_000))
    assert len(backends := backends_in(tmp_path / "out")) == 7
    assert fragile_model.FRAGILE not in backends


def test_an_interrupted_search_keeps_its_estimates_for_another_size(search, monkeypatch):
    def interrupt(event):
        if isinstance(event, Milestone):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(FEW, within_bits(4), listen=interrupt)
    monkeypatch.setattr("qplug.tune.by_estimates.sampled_estimates", pytest.fail)
    rows, _, progress = search(FEW, within_bits(6))
    assert progress[0] == "resuming after 2 finished steps"
    assert 5.5 < rows["tuned"].metrics["bits_per_weight"].value <= 6


def test_layers_that_the_data_misses_do_not_get_the_fewest_bits(search, tmp_path, monkeypatch):
    monkeypatch.setenv(two_towers.DATA, "{}")
    rows, _, _ = search(FEW, within_bits(6.5), f"{two_towers.__file__}:build")
    backends = backends_in(tmp_path / "out")
    assert "int3" not in (backends["image.0"], backends["image.1"])
    assert any("never reaches 2 of its layers" in warning for warning in rows["tuned"].warnings)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["llama3 scaling", "qwen3 experts"])
def test_a_language_model_keeps_fused_layers_together(search, text_model, tmp_path, family):
    flags = text_model(language_model(family, vocab_size=512))
    limit = int(1.5 * smallest(search, (), **flags))
    _, tuning, _ = search((), within(limit), **flags)
    assert 0.97 * limit < model_bytes(tmp_path / "out") <= limit
    assert len(tuning.attempts) == 1

    groups = {}
    for name, _, label in compressed_layers(qplug.load(tmp_path / "out")):
        group = re.sub(r"experts\..*|[qkv]_proj|(gate|up)_proj", "", name)
        groups.setdefault(group, set()).add((label.backend, *label.options.items()))
    assert {len(variants) for variants in groups.values()} == {1}
    assert len(set.union(*groups.values())) > 2
    assert "model.embed_tokens.rows" in groups


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5"])
def test_other_text_models_keep_to_a_size(search, text_model, tmp_path, kind):
    flags = text_model(tiny_transformer(kind))
    limit = int(1.2 * smallest(search, (), **flags))
    rows, _, _ = search((), within(limit), **flags)
    assert model_bytes(tmp_path / "out") <= limit
    assert len(list(compressed_layers(qplug.load(tmp_path / "out")))) == rows["tuned"].layers.quantized > 0


@pytest.mark.slow
def test_a_pipeline_counts_whole_and_its_convolutions_shrink(search, tmp_path):
    flags = {"model": str(saved(tmp_path / "pipeline", tiny_pipeline())), "steps": 2}
    limit = int(1.05 * smallest(search, (), **flags))
    search((), within(limit), **flags)
    assert model_bytes(tmp_path / "out") <= limit
    assert "dense" in backends_in(tmp_path / "out").values()


@pytest.mark.extended
@pytest.mark.parametrize("export", ["gguf", "compressed-tensors"])
def test_an_export_of_experts_keeps_to_a_size_at_the_first_try(search, text_model, tmp_path, export):
    model = language_model("mixtral", vocab_size=exports.VOCABULARY)
    flags = text_model(model, exports.tokenizer(exports.LLAMA3_WORDS))
    _, tuning, _ = search((), within(limit := model_bytes(tmp_path / "model") // 3, export), **flags)
    assert 0.85 * limit < model_bytes(tmp_path / "out") <= limit
    assert len(tuning.attempts) == 1


@pytest.mark.slow
@pytest.mark.parametrize("export", ["gguf", "compressed-tensors"])
def test_the_command_exports_within_a_size_and_its_recipe_gives_the_same_files(
    search, text_model, tmp_path, export
):
    flags = text_model(*exportable())
    limit = int(1.3 * smallest(search, (), export, **flags))
    project, out = Project(tmp_path), tmp_path / "out"
    shared = (
        f"--model model --calibration calibration.txt --calibration-samples 8 --seq-len 32 --export {export}"
    )
    finished = project.run(f"tune {shared} --max-size {limit}B --out out")
    assert finished.returncode == 0, finished.stderr
    assert "For the least loss in" in finished.stdout
    written = model_bytes(out)
    assert 0.93 * limit < written == read_report(out).results[-1].metrics["disk_bytes"].value <= limit

    assert project.run(f"quantize {shared} --recipe out/recipe.toml --out again").returncode == 0
    again = {path.name: path.read_bytes() for path in (tmp_path / "again").iterdir()}
    assert again == {name: (out / name).read_bytes() for name in again}
    assert sum(map(len, again.values())) == written


@pytest.mark.slow
def test_an_export_is_made_as_small_as_a_quality_limit_allows(search, text_model, tmp_path):
    rows, _, _ = search((), Goal(Limit("kl", 0.005), "size", export="gguf"), **text_model(*exportable()))
    assert 0.001 < rows["tuned"].metrics["kl"].value <= 0.005
    (file,) = (tmp_path / "out").glob("*.gguf")
    assert file.stat().st_size < rows["baseline"].metrics["weight_bytes"].value / 3


@pytest.mark.slow
def test_another_tool_s_checkpoint_shrinks_further(search, text_model, tmp_path):
    model, tokenizer = exportable()
    flags = text_model(model, tokenizer) | {"model": str(tmp_path / "theirs")}
    qplug.quantize(model, "int8-weights:group=32")
    qplug.export(model, flags["model"], "compressed-tensors", companions={"tokenizer": tokenizer})
    limit = model_bytes(tmp_path / "theirs") // 2
    search((), within(limit, "gguf"), **flags)
    assert 0.9 * limit < model_bytes(tmp_path / "out") <= limit


@pytest.mark.gpu
@pytest.mark.parametrize("export", [None, "gguf"])
def test_a_size_is_kept_on_a_gpu(search, text_model, tmp_path, export):
    model = language_model("mixtral", dtype=torch.bfloat16, vocab_size=exports.VOCABULARY)
    flags = text_model(model, exports.tokenizer(exports.LLAMA3_WORDS))
    limit = model_bytes(tmp_path / "model") // 2
    rows, tuning, _ = search((), within(limit, export), device="cuda", **flags)
    assert 0.85 * limit < model_bytes(tmp_path / "out") <= limit
    assert len(tuning.attempts) == 1
    assert rows["tuned"].metrics["kl"].value < 0.1


def exportable():
    tokenizer = exports.tokenizer(exports.LLAMA3_WORDS)
    sizes = {"hidden_size": 256, "intermediate_size": 320, "vocab_size": exports.VOCABULARY}
    return language_model("Llama", tie_word_embeddings=True, **sizes), tokenizer
