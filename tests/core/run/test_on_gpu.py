import json
import subprocess
from dataclasses import replace

import pytest
import torch
from command_line import QPLUG, values
from language_models import language_model
from pretrained_folders import CHARACTERS, build, character_tokenizer, saved, tiny_transformer
from torch import nn

import qplug
from qplug.bench import pair
from qplug.bench.measure_grid import measure_grid
from qplug.cli.bench import linear_grid
from qplug.run import placement

pytestmark = pytest.mark.gpu

VARIANT = "float:dtype=bfloat16"


class Waits(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.any() else x


def small_model():
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    return model.cuda(), torch.randn(64, 256, device="cuda")


def test_a_row_has_both_clocks():
    model, x = small_model()
    state = torch.cuda.get_rng_state()
    baseline, row = qplug.compare(model, x, [VARIANT], repeats=6).results
    assert {"latency_ms", "device_ms", "peak_memory_bytes"} <= baseline.metrics.keys()
    assert {"speedup", "device_speedup", "load_s"} <= row.metrics.keys()
    assert row.metrics["weight_bytes"].value < row.metrics["peak_memory_bytes"].value
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_model_that_cannot_be_captured_lacks_only_device_time():
    model, x = small_model()
    model.append(Waits(256, 8).cuda())
    for row in qplug.compare(model, x, [VARIANT], repeats=2).results:
        assert row.status == "ok"
        assert list(row.absent) == ["device_ms"]


def test_models_that_do_not_fit_together_take_turns(monkeypatch):
    monkeypatch.setattr(placement, "_SPARE_SHARE", 1.0)
    model, x = small_model()
    _, *rows = qplug.compare(model, x, [VARIANT, "dense:kernel=reference"], repeats=2).results
    for row in rows:
        assert row.status == "ok", row.reason
        assert {"speedup", "rel_error"} <= row.metrics.keys()
        assert any("not interleaved" in warning for warning in row.warnings)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("llama", ["perplexity", "kl", "top1_agreement"]),
        ("vit", ["kl", "top1_agreement"]),
        ("albert", ["cosine"]),
    ],
)
def test_quality_is_the_same_when_the_models_take_turns(kind, names, tmp_path, monkeypatch):
    tokenizer = [] if kind == "vit" else [character_tokenizer()]
    folder = saved(tmp_path, tiny_transformer(kind), *tokenizer)
    workload = build(folder, device="cuda", dtype=torch.float16, batch=16)
    workload = replace(workload, evaluation=[workload.kwargs])
    together = qplug.compare(workload, "dense:smooth=false", repeats=2).results[1]
    monkeypatch.setattr(placement, "_SPARE_SHARE", 1.0)
    apart = qplug.compare(workload, "dense:smooth=false", repeats=2).results[1]

    assert any("not interleaved" in warning for warning in apart.warnings)
    for name in names:
        assert apart.metrics[name] == together.metrics[name]
    assert apart.generations == together.generations
    assert len(apart.generations) == (3 if kind == "llama" else 0)


def test_a_language_model_gets_every_clock_at_each_shape(tmp_path):
    model = language_model("llama", dtype=torch.bfloat16, vocab_size=len(CHARACTERS))
    saved(tmp_path, model, character_tokenizer())
    line = "run --backends int4:method=nearest --batch 1,4 --seq-len 8,24 --repeats 2 --format json --model"
    report = json.loads(subprocess.check_output([*QPLUG, *line.split(), tmp_path]))

    shapes = [(1, 8), (1, 24), (4, 8), (4, 24)]
    assert {tuple(line["case"].values()) for line in report["answer"] if "case" in line} == set(shapes)
    for shape, row in zip(shapes, report["results"][1::2], strict=True):
        assert (tuple(row["case"].values()), row["status"]) == (shape, "ok")
        assert {"baseline_latency_ms", "baseline_device_ms", "graphed_tokens_per_s"} <= values(row).keys()
        assert "fused" in row["implementation"]


def test_few_rows_rotate_both_contenders_past_l2(monkeypatch):
    lengths = []

    def time_device(rotations, *rest):
        lengths.append([len(rotation) for rotation in rotations])
        return real(rotations, *rest)

    real = pair.time_device
    monkeypatch.setattr(pair, "time_device", time_device)
    grid = linear_grid("2048x2048", "128,129")
    rows = [row for _, row in measure_grid(grid, VARIANT, torch.device("cuda", 0), torch.float32, 0, 6)]
    assert all({"device_ms", "host_us", "tops"} <= row.metrics.keys() for row in rows), rows
    cache = torch.cuda.get_device_properties(0).L2_cache_size
    (ours, theirs), unrotated = lengths
    assert min(ours * 2, theirs * 4) * 2048**2 > 2.9 * cache
    assert unrotated == [1, 1]


class WorksHarderInAGraph(nn.Linear):
    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda._sleep(50_000_000)
        return super().forward(x)


def test_a_replay_far_slower_than_the_eager_call_is_no_result():
    model, x = small_model()
    model.append(WorksHarderInAGraph(256, 8).cuda())
    for row in qplug.compare(model, x, [VARIANT], repeats=3).results:
        assert not {"device_ms", "device_speedup"} & row.metrics.keys()
        assert "a graph replay took" in row.absent["device_ms"]
