"""Models that are too large to be held twice. Without a GPU, the size of its memory is made up."""

import shutil
import types
import weakref

import pytest
import torch
from torch import nn

import qplug
from qplug.measure.memory import held_bytes
from qplug.run import placement, reloading
from qplug.run.placement import Placement

CPU = torch.device("cpu")


def layers(width=64):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(8)), nn.BatchNorm1d(width)).eval()


def addresses(model):
    return [tensor.data_ptr() for tensor in model.state_dict().values()]


def leave_free(monkeypatch, size):
    monkeypatch.setattr(placement, "_free_and_total_bytes", lambda device: (size, 0))


def test_the_baseline_borrows_the_weights_of_a_subject_that_is_still_float(monkeypatch):
    leave_free(monkeypatch, 0)
    baseline = layers()
    own, placed = addresses(baseline), Placement(baseline, CPU, 0)
    copied = addresses(placed.subject)
    assert not placed.together and set(own).isdisjoint(copied)
    torch.testing.assert_close(placed.subject.state_dict(), baseline.state_dict(), rtol=0, atol=0)
    with placed.baseline_before_changes():
        assert addresses(baseline) == copied
    assert (addresses(baseline), addresses(placed.subject)) == (own, copied)


def test_a_replaced_weight_is_not_kept_for_the_baseline(monkeypatch):
    leave_free(monkeypatch, 0)
    placed = Placement(layers(), CPU, 0)
    weight = weakref.ref(placed.subject[0].weight.untyped_storage())
    placed.subject[0] = nn.Identity()
    assert weight() is None


@pytest.mark.parametrize(("share", "is_apart"), [(0.5, True), (2, False)])
def test_models_that_take_turns_get_every_figure(monkeypatch, share, is_apart):
    model, moved = layers(), []
    leave_free(monkeypatch, share * held_bytes(model))
    on_host = placement._on_host
    monkeypatch.setattr(
        placement, "_on_host", lambda each, device: moved.append(each) or on_host(each, device)
    )
    baseline, row = qplug.compare(model, torch.randn(32, 64), ["int4"], repeats=2).results
    assert "load_s" in baseline.metrics and {"load_s", "speedup", "rel_error"} <= row.metrics.keys()
    assert any("not interleaved" in warning for warning in row.warnings) == is_apart
    # The baseline makes way for its own reloaded copy.
    assert any(type(each[0]) is nn.Linear for each in moved) == is_apart


def test_a_metric_moves_the_baseline_one_way_only(monkeypatch):
    subject, baseline, moves = layers(), layers(), []
    own, device = baseline[0].weight.data_ptr(), torch.device("cuda")
    with qplug.baseline_in_place(subject, baseline) as has_moved:
        assert not has_moved
    monkeypatch.setattr(placement, "model_device", lambda model: device if model is subject else CPU)
    # A copy stands for the GPU's.
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, place: tensor.clone())
    monkeypatch.setattr(nn.Module, "to", lambda model, place: moves.append((model, str(place))))
    with qplug.baseline_in_place(subject, baseline) as has_moved:
        assert has_moved and baseline[0].weight.data_ptr() != own
    assert baseline[0].weight.data_ptr() == own
    assert moves == [(subject, "cpu"), (baseline, "cuda"), (baseline, "cpu"), (subject, "cuda")]


def test_a_model_that_the_disk_cannot_take_is_not_written(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100_000))
    baseline, row = qplug.compare(layers(), torch.randn(32, 64), ["int4"], repeats=2).results
    assert "GB free" in baseline.absent["disk_bytes"]
    assert row.metrics["disk_bytes"].value < 100_000


@pytest.mark.gpu
def test_a_gpu_never_holds_the_float_model_twice(monkeypatch):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(96))).to("cuda", torch.bfloat16)
    size, allocated = held_bytes(model), []
    # This counts `model`, since the baseline is a copy of it.
    others = torch.cuda.memory_allocated()
    monkeypatch.setattr(placement, "_SPARE_SHARE", 1.0)

    def noting(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            allocated.append(torch.cuda.memory_allocated() - others)
            return result

        return call

    monkeypatch.setattr(reloading, "load", noting(reloading.load))
    inputs = torch.randn(64, 2048, device="cuda", dtype=torch.bfloat16)
    calibration = noting(lambda: qplug.Calibration([model[0](inputs)], "the first layer's outputs"))
    workload = qplug.Workload(model, args=(inputs,), calibration=calibration)
    assert all(
        "load_s" in row.metrics for row in qplug.compare(workload, "dense:smooth=true", repeats=2).results
    )
    assert len(allocated) == 3 and max(allocated) < 1.5 * size
