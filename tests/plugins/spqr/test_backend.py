import copy

import pytest
import torch
from torch import nn

import qplug
from qplug.testing import check_backend
from qplug_kernels.spqr import reference
from qplug_spqr.metric_hooks import qplug_measure


def model_of(variant, calibration=None):
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 7))
    return model, qplug.quantize(model, variant, calibration)


def test_conformance_with_interleaved_outliers():
    assert set(check_backend("spqr:layout=ptcsr").values()) == {"passed"}


def test_without_calibration_the_row_says_so():
    model, summary = model_of("spqr")
    assert summary.notes == (
        "rounded without error feedback or activation order, since there is no calibration data",
    )
    assert summary.implementation == "reference"
    assert model[0].packed.in_perm is None


def test_with_calibration_the_columns_are_reordered():
    model, summary = model_of("spqr", [torch.randn(100, 64) * torch.arange(1, 65) ** 3])
    assert summary.notes == ()
    assert model[0].packed.permutation()[-1] == 0


def test_the_share_of_outliers_is_reported():
    model, _ = model_of("spqr:threshold=0.05:layout=ptcsr")
    count = sum(len(layer.packed.with_layout("csr").col_vals) for layer in model)
    assert count > 0
    assert qplug_measure(model).value == pytest.approx(100 * count / (64 * 48 + 48 * 7))
    assert qplug_measure(nn.Linear(4, 4)) is None


def test_what_the_format_cannot_hold_is_skipped_with_the_reason():
    model = nn.ModuleList([nn.Linear(32769, 1), nn.Linear(16, 16), nn.Conv2d(4, 4, 1), nn.Linear(16, 16)])
    model[1].weight.data[0, 0] = 1e5
    assert qplug.quantize(model, "spqr:protect=false").skipped == {
        "0": "more than 32768 input features",
        "1": "weights beyond 8192, which 16-bit scales cannot span",
        "2": "linear layers only",
    }


def test_asking_for_the_cuda_kernel_on_a_cpu_runs_nothing_else():
    with pytest.warns(UserWarning, match="kernel=sm80 needs an NVIDIA GPU"):
        assert model_of("spqr:kernel=sm80")[1].quantized == []


@pytest.mark.parametrize("option", ["threshold=0", "damping=-1", "layout=coo"])
def test_bad_options(option):
    with pytest.raises(qplug.UsageError, match=option.partition("=")[0]):
        model_of(f"spqr:{option}")


def test_a_state_with_other_outliers_loads_and_one_with_bad_indices_does_not():
    (source, _), (target, _) = model_of("spqr:threshold=0.05", [torch.randn(99, 64)]), model_of("spqr")
    input = torch.randn(3, 64)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(input), source(input))

    state = copy.deepcopy(source.state_dict())
    state["0.col_vals"][-1] |= 0x7FFF
    with pytest.raises(RuntimeError, match="column beyond 63"):
        target.load_state_dict(state)
    assert torch.equal(target(input), source(input))


@pytest.mark.gpu
def test_quantizing_on_a_gpu_is_as_good_as_on_the_cpu():
    layer, input = nn.Sequential(nn.Linear(256, 128)), torch.randn(500, 32) @ torch.randn(32, 256)
    errors = {}
    for device, implementation in (("cpu", "reference"), ("cuda", "sm80")):
        model = copy.deepcopy(layer).to(device)
        assert qplug.quantize(model, "spqr", [input.to(device)]).implementation == implementation
        errors[device] = (model(input.to(device)).cpu() - layer(input)).norm().item()
    assert errors["cuda"] == pytest.approx(errors["cpu"], rel=0.1)


def test_calibration_decodes_each_layer_once_and_keeps_no_float_copy(monkeypatch):
    decoded, decode_stored = [], reference.decode_stored
    monkeypatch.setattr(reference, "decode_stored", lambda packed: decoded.append(1) or decode_stored(packed))
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    qplug.quantize(model, "spqr", calibration=[torch.randn(16, 32) for _ in range(8)])
    # The last layer's output is of no use to calibration.
    assert len(decoded) == 2
    assert [layer.qplug_implementation for layer in model] == ["reference"] * 3
