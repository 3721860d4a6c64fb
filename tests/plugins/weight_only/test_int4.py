import pytest
import torch
from torch import nn

import qplug


def quantize_weight(weight, hessian, group, first=None):
    return qplug.round_weight(
        weight, qplug.WeightFormat(range(-8, 8), group), qplug.Statistics(hessian=hessian, first=first)
    )


def correlated_inputs(features, rows=1024):
    mixing = torch.randn(features, features) * torch.logspace(0, -1.5, features)[:, None]
    return torch.randn(rows, features) @ mixing * torch.rand(features).add(0.2)


def test_the_largest_weight_of_a_group_goes_to_the_longer_side():
    weight = torch.randn(8, 256)
    rounded = quantize_weight(weight, None, 64)
    codes, scales = rounded.values, rounded.scales
    largest = weight.view(8, 4, 64).abs().argmax(-1, keepdim=True)
    # A scale a little wider than that weight needs may fit the others better.
    assert codes.reshape(8, 4, 64).gather(-1, largest).unique().tolist() == [-8, -7]
    assert (scales < 0).any() and (scales > 0).any()


def test_weights_that_are_4_bit_already_stay_exactly_so():
    codes = torch.randint(-8, 8, (20, 256)).index_fill_(1, torch.tensor([0, 128]), -8)
    weight = codes * torch.randn(20, 2).half().float().repeat_interleave(128, 1)
    inputs = correlated_inputs(256)
    for hessian in (None, inputs.T @ inputs):
        assert torch.equal(quantize_weight(weight, hessian, 128).dequantize(), weight)


def test_clipping_beats_the_whole_range():
    groups = torch.randn(64, 128)
    scale = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    unclipped = (groups / scale).round().clamp(-8, 7) * scale
    assert (quantize_weight(groups, None, 128).dequantize() - groups).norm() < 0.97 * (
        unclipped - groups
    ).norm()


@pytest.mark.parametrize("features", [256, 100])
def test_gptq_lowers_the_output_error_and_changes_no_argument(features):
    weight, inputs = torch.randn(48, features), correlated_inputs(features)
    weight[3], inputs[:, 5] = 0, 0
    hessian = inputs.T @ inputs
    given = weight.clone(), hessian.clone()
    nearest, gptq = (quantize_weight(weight, each, 128).dequantize() for each in (None, hessian))
    assert (inputs @ (gptq - weight).T).norm() < 0.7 * (inputs @ (nearest - weight).T).norm()
    assert not gptq[3].any()
    assert torch.equal(weight, given[0]) and torch.equal(hessian, given[1])


def test_the_first_token_is_kept_nearly_exact_at_little_cost_to_the_others():
    weight, inputs, first = torch.randn(48, 256), correlated_inputs(256), torch.randn(256)
    plain, weighted = (
        quantize_weight(weight, inputs.T @ inputs, 128, each).dequantize() - weight for each in (None, first)
    )
    assert (weighted @ first).norm() < 0.3 * (plain @ first).norm()
    assert (weighted @ inputs.T).norm() < 1.05 * (plain @ inputs.T).norm()


def test_the_method_follows_the_data_and_is_saved(tmp_path):
    def model():
        return nn.Sequential(nn.Linear(192, 40), nn.Unflatten(1, (10, 2, 2)), nn.Conv2d(10, 4, 1))

    assert "no calibration data" in qplug.quantize(model(), "int4:protect=false").notes[0]
    with pytest.warns(UserWarning, match="method=gptq needs calibration data"):
        qplug.quantize(model(), "int4:method=gptq")
    calibrated, inputs = model(), correlated_inputs(192)
    summary = qplug.quantize(calibrated, "int4:protect=false", [inputs])
    assert (summary.quantized, summary.skipped) == (["0"], {"2": "linear layers only"})
    assert [each.shape for each in calibrated[0].int4_weight.unpack()] == [(40, 192), (40, 3)]
    qplug.save(calibrated, tmp_path)
    assert '"method": "aimed"' in (tmp_path / "qplug.json").read_text()
    assert torch.equal(qplug.load(tmp_path, model())(inputs), calibrated(inputs))


@pytest.mark.parametrize(("method", "calibrates"), [("auto", False), ("gptq", True), ("aimed", True)])
def test_random_weights_are_calibrated_only_on_request(method, calibrates):
    model, asked = nn.Sequential(nn.Linear(64, 16)), []
    summary = qplug.quantize(
        model,
        f"int4:protect=false:method={method}",
        lambda: asked.append(True) or [correlated_inputs(64)],
        random_weights=True,
    )
    assert bool(asked) == calibrates
    assert ("rounded to the nearest code, since the weights are random" in summary.notes) != calibrates


def test_it_holds_no_float_copy():
    model = nn.Sequential(nn.Linear(512, 256, bias=False))
    _, row = qplug.compare(
        model, torch.randn(4, 512), ["int4:method=nearest:protect=false"], repeats=1
    ).results
    assert row.metrics["bits_per_weight"].value == 4.125
    # torch's kernel for a CPU wants each group's scale and an offset in BF16.
    assert row.metrics["weight_bytes"].value == 512 * 256 * (4.125 + 32 / 128) / 8


def test_weights_that_no_scale_spans_are_left():
    model = nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 4))
    model[0].weight.data[0, 0] = -1e6
    assert "16-bit scales" in qplug.quantize(model, "int4:protect=false").skipped["0"]
