"""Whole searches. Most run the worker's side in this process, which spares each an import of torch."""

import json
import random
import string
import time
from pathlib import Path

import fragile_model
import pytest
import torch
import two_towers
from command_line import Project
from fake_backends import PlainInt8, install_backend
from language_models import language_model
from pretrained_folders import character_tokenizer, tiny_pipeline, tiny_transformer
from tiny_models import relative_error

import qplug
from qplug.checkpoint.folder import TUNING_JOURNAL
from qplug.checkpoint.save_and_load import load_companions
from qplug.cli import main
from qplug.report import read_report
from qplug.results import Result
from qplug.tune.goal import Goal, Limit
from qplug.tune.job import Milestone
from qplug.variants.recipe import read_recipe

DENSE = "dense:smooth=false:kernel=reference"
SMALL = Goal(Limit("rel_error", 0.01), "size")


def qplug_tune(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["tune", *map(str, arguments)])
    return stop.value.code


def test_the_command_outlives_a_crash_and_writes_a_model_that_keeps_to_the_limit(tmp_path):
    project, out = Project(tmp_path), tmp_path / "out"
    project.write("model.py", Path(fragile_model.__file__).read_text())
    crash = "import os, qplug\n@qplug.hookimpl\ndef qplug_quantize_layer(): print('noise'); os._exit(3)\n"
    project.install("backends", "crash", crash)
    finished = project.run(
        f"tune --model model.py:build --backends {DENSE},crash --objective size --max-error 0.01 "
        "--repeats 6 --format json --out out"
    )

    assert finished.returncode == 1
    assert "resuming after 4 finished steps" in finished.stderr
    assert json.loads(finished.stdout) == json.loads((out / "report.json").read_text())
    report = read_report(out)
    baseline, uniform, crashed, tuned = report.results
    assert (crashed.variant, crashed.status) == ("crash", "failed")
    assert tuned.metrics["rel_error"].value < 0.01 < uniform.metrics["rel_error"].value
    assert tuned.metrics["weight_bytes"].value < 0.4 * baseline.metrics["weight_bytes"].value
    assert report.tuning.chosen == tuned.variant == "tuned"
    assert report.tuning.worst_layers[0].layer == fragile_model.FRAGILE
    assert read_recipe(out / "recipe.toml").layers == {"*": DENSE, fragile_model.FRAGILE: "baseline"}
    assert not (out / TUNING_JOURNAL).exists()

    torch.manual_seed(0)
    original, _ = fragile_model.build()
    fresh = torch.randn(32, fragile_model.WIDTH)
    loaded = qplug.load(out, model=fragile_model.Fragile())
    assert 0 < relative_error(loaded(fresh), original(fresh)) < 0.01
    qplug.quantize(original, out / "recipe.toml")
    assert torch.equal(original(fresh), loaded(fresh))


def test_an_interrupted_search_repeats_no_finished_step(search, monkeypatch):
    quantized = []
    install_backend(monkeypatch, "counted", quantize_layer=lambda: quantized.append(None) or qplug.Skip("no"))

    def interrupt(event):
        if isinstance(event, Milestone) and event.text.startswith("mix"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(("counted", DENSE), listen=interrupt)
    monkeypatch.setattr("qplug.tune.evaluator.estimate_effects", pytest.fail)
    rows, _, progress = search(("counted", DENSE))
    assert progress[0] == "resuming after 6 finished steps"
    assert len(quantized) == 8
    assert [row.status for row in rows.values()] == ["ok", "skipped", "ok", "ok"]


@pytest.mark.parametrize("change", ["seed", "damage"])
def test_a_journal_of_another_model_or_a_damaged_one_is_ignored(search, tmp_path, change):
    def interrupt(event):
        if isinstance(event, Result):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search((DENSE,), listen=interrupt)
    journal = tmp_path / "out" / TUNING_JOURNAL
    if change == "damage":
        journal.write_text(journal.read_text().replace('"ok"', '"no"'))
    _, tuning, progress = search((DENSE,), seed=int(change == "seed"))
    assert tuning.chosen == "tuned"
    assert not progress[0].startswith("resuming")


def test_a_uniform_variant_wins_where_no_mix_does_better(search):
    rows, tuning, _ = search((DENSE,), Goal(Limit("psnr_db", 10), "size"))
    assert tuning.recipe == {"*": DENSE}
    assert rows["tuned"].notes[0] == f"this is {DENSE}"


def test_when_nothing_beats_the_baseline_the_baseline_is_saved(search, monkeypatch, tmp_path):
    class Slow(PlainInt8):
        def forward(self, input):
            time.sleep(0.005)
            return super().forward(input)

    install_backend(monkeypatch, "slow", quantize_layer=lambda layer: Slow(layer))
    rows, tuning, _ = search(("slow",), Goal(Limit("psnr_db", 10), "latency"))
    assert (tuning.chosen, tuning.objective, list(rows)) == (
        "baseline",
        "eager latency",
        ["baseline", "slow"],
    )
    loaded = qplug.load(tmp_path / "out", model=fragile_model.Fragile())
    assert type(loaded.blocks[0].up) is torch.nn.Linear


def test_a_backend_that_cannot_be_saved_still_gets_its_recipe(search, monkeypatch, tmp_path):
    def quantize_layer(layer):
        replacement = PlainInt8(layer)
        replacement.register_buffer("codes", replacement.codes, persistent=False)
        return replacement

    install_backend(monkeypatch, "plain", quantize_layer=quantize_layer)
    with pytest.raises(qplug.CheckpointError, match="qplug_load_layer"):
        search(("plain",))
    assert read_recipe(tmp_path / "out" / "recipe.toml").layers == {
        "*": "plain",
        fragile_model.FRAGILE: "baseline",
    }


def test_a_language_model_gets_a_mix_within_its_kl(search, tmp_path):
    tiny_transformer("llama").save_pretrained(tmp_path / "llama")
    character_tokenizer().save_pretrained(tmp_path / "llama")
    texts = {name: str(tmp_path / f"{name}.txt") for name in ("data", "calibration")}
    for seed, path in enumerate(texts.values()):
        Path(path).write_text("".join(random.Random(seed).choices(string.ascii_lowercase, k=4000)))
    sizes = {"seq_len": 32, "samples": 16, "calibration_samples": 8}
    variants = ("dense:kernel=reference", "bnb:kind=nf4")
    rows, tuning, _ = search(
        variants, Goal(Limit("kl", 0.02), "size"), str(tmp_path / "llama"), **texts, **sizes
    )
    dense, nf4, tuned = (rows[name].metrics for name in (*variants, "tuned"))
    assert tuned["kl"].value + 2 * tuned["kl"].stderr <= 0.02 < nf4["kl"].value
    assert tuned["weight_bytes"].value < dense["weight_bytes"].value
    assert set(tuning.recipe.values()) >= set(variants)


def test_a_pipeline_is_saved_around_its_tuned_denoiser(search, tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "pipeline")
    rows, _, _ = search((DENSE,), Goal(Limit("psnr_db", 50), "size"), str(tmp_path / "pipeline"), steps=2)
    denoiser = qplug.load(tmp_path / "out")
    compressed = [module for module in denoiser.modules() if hasattr(module, "qplug_implementation")]
    assert len(compressed) == rows["tuned"].layers.quantized > 0
    assert load_companions(tmp_path / "out", denoiser)["pipeline"].unet is denoiser


@pytest.mark.gpu
def test_layers_are_timed_under_graph_replay_on_a_gpu(search):
    rows, tuning, _ = search(("dense",), Goal(Limit("rel_error", 0.01), "latency"), device="cuda")
    assert tuning.objective == "device latency"
    assert "device_speedup" in rows["dense"].metrics
    assert tuning.worst_layers
    assert not any("left out" in warning for warning in rows["dense"].warnings)


@pytest.mark.gpu
def test_decoding_is_an_objective_on_a_gpu(search, tmp_path):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 16,
        "initializer_range": 0.02,
    }
    language_model("llama", **sizes).save_pretrained(tmp_path / "llama")
    goal = Goal(Limit("rel_error", 10), "decode")
    rows, tuning, _ = search(("int4:method=nearest",), goal, str(tmp_path / "llama"), "cuda", seq_len=16)
    assert tuning.objective == "decode latency"
    assert all("graphed_tokens_per_s" in row.metrics for row in rows.values())
    assert tuning.attempts and all("decode speed-up" in attempt for attempt in tuning.attempts)


def test_int4_is_mixed_with_other_backends(search):
    rows, tuning, _ = search((DENSE, "int4"), Goal(Limit("rel_error", 0.05), "size"))
    assert rows["tuned"].metrics["rel_error"].value <= 0.05
    assert any(variant == "int4" for variant in tuning.recipe.values())


@pytest.mark.parametrize(
    ("variant", "goal", "message"),
    [
        (DENSE, Goal(Limit("kl", 0.1), "size"), "needs a causal language model"),
        (DENSE, Goal(SMALL.limit, "latency", "device"), "use --clock eager"),
        (DENSE, Goal(SMALL.limit, "decode"), "needs a causal language model of transformers on a CUDA GPU"),
        ("dense:compile=true", SMALL, "compile the tuned model instead"),
    ],
)
def test_a_goal_that_cannot_be_measured_is_refused(search, variant, goal, message):
    with pytest.raises(qplug.UsageError, match=message):
        search((variant,), goal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one quality limit"),
        (["--min-psnr", 40, "--max-kl", 1], "give one quality limit"),
        (["--max-error", "nan"], "--max-error must lie between"),
        (["--min-psnr", 40, "--max-size", "1GB"], "or one size"),
        (["--max-bits", 4, "--max-size", "1GB"], "or one size"),
        (["--max-size", "1,5GB"], "such as 18GB"),
        (["--max-size", "0MB"], "a size above 0"),
        (["--max-bits", "nan"], "--max-bits must lie between"),
        (["--max-bits", 4, "--objective", "decode"], "leave out --objective"),
        (["--max-bits", 4, "--repeats", 6], "leave out --repeats"),
        (["--max-bits", 4, "--export", "ggfu"], "did you mean 'gguf'"),
        (["--max-kl", 1, "--export", "gguf", "--objective", "latency"], "use --objective size"),
        (["--min-psnr", 100], "--min-psnr must lie between 0 and 100"),
        (["--min-psnr", 40, "--objective", "speed"], "'latency', 'size'"),
        (["--min-psnr", 40, "--objective", "size", "--clock", "eager"], "leave it out"),
        (["--min-psnr", 40, "--backends", "dnese"], "did you mean 'dense'"),
        (["--min-psnr", 40, "--backends", "coreml"], "exports whole models"),
    ],
)
def test_a_wrong_call_gets_one_line_and_writes_nothing(arguments, message, tmp_path, capfd):
    assert qplug_tune("--out", tmp_path / "out", *arguments) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.rglob("*.*")) == []


@pytest.mark.parametrize(
    ("flags", "message"), [([], "will not overwrite"), (["--export", "gguf"], "an export overwrites nothing")]
)
def test_a_folder_of_other_files_is_refused(tmp_path, capfd, flags, message):
    (tmp_path / "notes.txt").write_text("mine")
    assert qplug_tune("--out", tmp_path, "--min-psnr", 40, *flags) == 2
    assert message in capfd.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.fixture
def towers(monkeypatch):
    """Names a model of two towers, after adding keywords to the batches that it comes with."""

    def with_data(**changes):
        monkeypatch.setenv(two_towers.DATA, json.dumps(changes))
        return f"{two_towers.__file__}:build"

    return with_data


@pytest.mark.parametrize(
    ("reaching", "limit", "expected"),
    [
        ("timed", 10, "text.0 text.1"),
        ("timed evaluation", 10, "text.0 text.1"),
        ("calibration", 0.03, "text.1"),
        ("evaluation calibration", 0.03, "text.1 image.0 image.1"),
    ],
)
def test_a_layer_is_compressed_only_if_data_both_chose_and_checked_it(
    search, towers, tmp_path, reaching, limit, expected
):
    model = towers(**{role: {"images": 32} for role in reaching.split()})
    rows, _, _ = search((DENSE,), Goal(Limit("rel_error", limit), "size"), model)
    assert list(json.loads((tmp_path / "out" / "qplug.json").read_text())["layers"]) == expected.split()
    assert qplug.quantize(two_towers.Towers(), tmp_path / "out" / "recipe.toml").quantized == expected.split()
    warned = any("never reaches 2 of its layers" in warning for warning in rows[DENSE].warnings)
    assert warned == ("image" not in expected)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"calibration": {"spread": 2}},
        {"evaluation": {"spread": 2}},
        {"calibration": {"images": 1}},
        {"timed": {"extra": {"scale": 2}}},
    ],
)
def test_a_search_resumes_only_on_the_same_data(search, towers, change):
    def resumes(**changes):
        lines = []

        def interrupt(event):
            if isinstance(event, Milestone):
                lines.append(event.text)
            if isinstance(event, Result):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            search((DENSE,), model=towers(**{"timed": {"extra": {"scale": 1}}} | changes), listen=interrupt)
        return lines == ["resuming after 1 finished steps"]

    assert not resumes()
    assert resumes(**change) == (not change)


def test_a_classifier_is_limited_by_its_agreement(search, tmp_path):
    (tmp_path / "classifier.py").write_text(
        "import fragile_model, qplug, torch\n"
        "def build():\n"
        "    model, (inputs,) = fragile_model.build()\n"
        "    evaluation = [torch.randn(2000, inputs.shape[-1])]\n"
        "    return qplug.Workload(model, (inputs,), task='classifier', evaluation=evaluation)\n"
    )
    goal = Goal(Limit("top1_agreement", 0.99), "size")
    rows, tuning, _ = search((DENSE,), goal, f"{tmp_path / 'classifier.py'}:build")
    uniform, tuned = (rows[name].metrics for name in (DENSE, "tuned"))
    assert uniform["top1_agreement"].value < 0.99 <= tuned["top1_agreement"].value
    worst = tuning.worst_layers[0]
    assert (tuning.metric, worst.layer, worst.chosen) == ("top1_agreement", fragile_model.FRAGILE, "baseline")
