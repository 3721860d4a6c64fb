import pytest
import torch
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
