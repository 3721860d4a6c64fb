"""The answer of whole runs: the command that it recommends, and several shapes."""

import json
import shlex

import pytest
import torch
from command_line import COPYING_BACKEND, MODEL, values
from language_models import language_model
from pretrained_folders import CHARACTERS, character_tokenizer, saved
from safetensors.torch import load_file

import qplug
from qplug.records import Settings
from qplug.run.command import for_quantizing, quantize_command
from qplug.run.inspection import Candidate
from qplug.run.jobs import ModelSpec

KEEPING_METRIC = """
    import qplug

    @qplug.hookimpl
    def qplug_measure(subject, variant):
        qplug.save(subject, f"measured-{variant}")
"""
SHAPED_MODEL = """
    import torch

    class Model(torch.nn.Linear):
        def forward(self, x):
            assert len(x) != 5, "five is too many"
            return self.inner(x)

    def build(settings):
        model = Model(64, 64 + (settings.batch == 7))
        model.inner = torch.nn.Linear(64, 256)
        return model, (torch.randn(settings.batch, settings.seq_len or 3, 64),)
"""
COUNTING_BACKEND = """
    import copy, os, pathlib, qplug

    @qplug.hookimpl
    def qplug_quantize_layer(layer):
        with pathlib.Path("calls").open("a") as calls:
            calls.write("x")
        layer = copy.deepcopy(layer)
        layer.register_forward_pre_hook(lambda _, args: os._exit(3) if len(args[0]) == 9 else None)
        return layer
"""


def outcomes(report):
    return [(*row["case"].values(), row["variant"], row["status"]) for row in report["results"]]


def test_the_recommended_command_makes_the_model_that_was_measured(project):
    model = language_model("llama", dtype=torch.bfloat16, vocab_size=len(CHARACTERS))
    saved(project.folder / "tiny", model, character_tokenizer())
    project.write("data.txt", "The quick brown fox jumps over the lazy dog. " * 4)
    project.install("metrics", "keep", KEEPING_METRIC)
    done = project.call(
        "run --model tiny --backends int8 --seed 3 --seq-len 16 --data data.txt --calibration-samples 4 "
        "--repeats 1 --format json"
    )
    report = json.loads(done.stdout)
    (advice,) = (line for line in report["answer"] if "size" in line.get("goals", ()))
    assert [len(row["generations"]) for row in report["results"]] == [3, 3]

    assert project.call(advice["command"].removeprefix("qplug ")).returncode == 0
    made, measured = (
        load_file(project.folder / name / "model.safetensors") for name in ("tiny-int8", "measured-int8")
    )
    torch.testing.assert_close(made, measured, rtol=0, atol=0)
    assert isinstance(
        qplug.load(project.folder / "tiny-int8").model.layers[0].mlp.up_proj, qplug.QuantizedLinear
    )


def test_a_shell_reads_the_command_back():
    settings = Settings(prompt="it's $HOME; *", trust_remote_code=True, out="results", tasks="piqa")
    model = ModelSpec("my models/net.py:build", "cuda:1", None, settings)
    assert shlex.split(
        quantize_command(
            for_quantizing(model, Candidate("dense"), ()), Candidate("mixes/a b.toml", recipe=True), None
        )
    ) == [
        *("qplug", "quantize", "--model", "my models/net.py:build", "--recipe", "mixes/a b.toml"),
        *("--device", "cuda:1", "--prompt", "it's $HOME; *", "--trust-remote-code", "--out", "net-a-b"),
    ]


def test_a_row_has_the_baseline_that_it_was_timed_against(project):
    done = project.call(f"run --model {MODEL} --backends float --repeats 7 --format json")
    metrics = json.loads(done.stdout)["results"][1]["metrics"]
    pairs = zip(metrics["baseline_latency_ms"]["samples"], metrics["latency_ms"]["samples"], strict=True)
    assert metrics["speedup"]["samples"] == pytest.approx([theirs / ours for theirs, ours in pairs])


@pytest.mark.extended
def test_several_shapes_are_compressed_once_and_each_is_measured(project):
    project.write("model.py", SHAPED_MODEL)
    project.install("backends", "counting", COUNTING_BACKEND)
    done = project.call(
        f"run --model {MODEL} --backends counting --batch 1,32 --seq-len 2,8 --repeats 1 --no-reload "
        "--format json"
    )
    report = json.loads(done.stdout)
    shapes = [(1, 2), (1, 8), (32, 2), (32, 8)]
    assert outcomes(report) == [(*shape, name, "ok") for shape in shapes for name in ("baseline", "counting")]
    assert (project.folder / "calls").read_text() == "x"
    rows = [values(row) for row in report["results"][1::2]]
    added = [row["peak_memory_bytes"] - row["weight_bytes"] for row in rows]
    assert added == sorted(set(added))
    assert [tuple(line["case"].values()) for line in report["answer"] if "case" in line] == shapes


@pytest.mark.extended
def test_a_shape_that_fails_costs_only_its_own_rows(project):
    project.write("model.py", SHAPED_MODEL)
    project.install("backends", "counting", COUNTING_BACKEND)
    done = project.run(f"run --model {MODEL} --backends counting --batch 1,5,2,9 --repeats 1 --format json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert [status for *_, status in outcomes(report)] == [
        *("ok", "ok"),
        *("failed", "skipped"),
        *("ok", "ok"),
        *("ok", "failed"),
    ]
    assert values(report["results"][1])["disk_bytes"] == values(report["results"][5])["disk_bytes"]
    assert "five is too many" in report["results"][2]["reason"]
    assert not any("missing" in warning for row in report["results"] for warning in row["warnings"])


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("run --backends copy --batch 1,7", "weights depend on --batch"),
        ("run --batch 1,x", "--batch takes whole numbers"),
        ("quantize --backend copy --seq-len 2,4 --out out", "only qplug run takes several"),
        ("run --tasks absent.jsonl", "cannot read absent.jsonl"),
        ("run --backends copy --batch 1 --tasks piqa", "needs a causal language model"),
        ("tune --backends copy --batch 1 --min-agreement 0.9 --out out", "or a classifier, and --data"),
        ("tune --min-agreement 95 --out out", "between 0 and 1"),
    ],
)
def test_wrong_calls(project, line, fault):
    project.write("model.py", SHAPED_MODEL)
    project.install("backends", "copy", COPYING_BACKEND)
    done = project.call(f"{line} --model {MODEL}")
    assert done.returncode == 2
    assert fault in done.stderr


@pytest.mark.parametrize("name", ["earlier", "zlater"])
def test_a_plugin_keeps_a_name_that_qplug_measures_too(project, name):
    project.write(
        "model.py",
        """
        import qplug, torch

        def build():
            model = torch.nn.Sequential(torch.nn.Linear(64, 64))
            return qplug.Workload(model, (torch.randn(16, 64),), task="classifier")
        """,
    )
    metric = (
        "import qplug\n@qplug.hookimpl\ndef qplug_measure(): return qplug.Metric('top1_agreement', 97, '%')"
    )
    project.install("metrics", name, metric)
    done = project.call(f"run --model {MODEL} --backends float --repeats 1 --out out")
    row = json.loads((project.folder / "out" / "report.json").read_text())["results"][1]
    assert values(row)["top1_agreement"] == 97 and {"kl", "rel_error"} <= values(row).keys()
    assert "9700" not in done.stdout and "failed" not in done.stdout
