import pytest
import torch
from tiny_models import relative_error

import qplug
from qplug.methods.shrinkage import trusted

FINE = qplug.WeightFormat(range(-128, 128), 32)
COARSE = qplug.WeightFormat(range(-8, 8), 32)


def statistics_of(rows, errors):
    halves = [x.mT @ e for x, e in zip(rows.chunk(2, -2), errors.chunk(2, -2), strict=True)]
    scale = 2 / rows.shape[-2]
    return qplug.Statistics(hessian=scale * rows.mT @ rows, drift=scale * torch.stack(halves, -3))


def move_of(weight, statistics):
    return qplug.round_weight(weight, FINE, statistics, aimed=True).dequantize() - weight


def test_the_weight_goes_half_the_way_to_what_the_drift_asks_for():
    weight, lacking = torch.randn(2, 48, 64)
    rows = torch.randn(4096, 64) * torch.linspace(1, 2, 64)[torch.randperm(64)]
    statistics = statistics_of(rows, rows @ lacking.T)
    before = statistics.drift.clone()
    assert relative_error(move_of(weight, statistics), lacking / 2) < 0.2
    assert torch.equal(statistics.drift, before)


def test_errors_that_the_inputs_do_not_predict_move_nothing():
    weight, rows, errors = torch.randn(48, 64), torch.randn(256, 64), 10 * torch.randn(256, 48)
    fitted = torch.linalg.lstsq(rows, errors).solution
    assert move_of(weight, statistics_of(rows, errors)).norm() < 0.05 * fitted.norm()


def test_few_rows_that_both_halves_repeat_are_trusted_little():
    rows, errors = torch.randn(16, 64).repeat(2, 1), torch.randn(16, 48).repeat(2, 1)
    statistics = statistics_of(rows, errors)
    kept = trusted(qplug.Statistics(hessian=statistics.hessian, drift=statistics.drift, samples=16))
    torch.testing.assert_close(kept.drift, statistics.drift / 5)


@pytest.mark.parametrize("format", [COARSE, *map(qplug.KNOWN_FORMATS.get, ("NVFP4", "MXFP4", "Q4_K"))])
def test_aiming_brings_stacked_experts_nearer_in_any_format(format):
    weights, rows = torch.randn(2, 16, 256), torch.randn(2, 2048, 256)
    wanted = 1.3 * rows @ weights.mT
    statistics = statistics_of(rows, wanted - rows @ weights.mT)
    plain, aimed = (qplug.round_weight(weights, format, statistics, aimed=each) for each in (False, True))
    errors = [relative_error(rows @ each.dequantize().mT, wanted) for each in (plain, aimed)]
    assert errors[1] < 0.8 * errors[0]
    own = qplug.Statistics(hessian=statistics.hessian[1], drift=statistics.drift[1])
    alone = qplug.round_weight(weights[1], format, own, aimed=True)
    assert (alone.values == aimed.values[1]).float().mean() > 0.98


def test_inputs_that_are_all_zero_leave_the_weight():
    weight = torch.randn(16, 32)
    assert move_of(weight, statistics_of(torch.zeros(64, 32), torch.randn(64, 16))).abs().max() < 0.05


@pytest.mark.parametrize("format", ["MXFP4", "NVFP4"])
def test_huge_weights_that_coarse_scales_would_clip_keep_their_output(format):
    weight, first = 0.2 * torch.randn(2, 24, 256), 0.1 * torch.randn(256)
    first[[40, 200]] = torch.tensor([3000.0, 1000.0])
    weight[0, 5, [40, 200]], weight[1, 20, [40, 200]] = 6.6, 6.5
    hessian = torch.outer(first, first) / 256 + 0.2 * torch.eye(256)
    statistics = qplug.Statistics(hessian=hessian.expand(2, -1, -1))
    codes = qplug.round_weight(weight, qplug.KNOWN_FORMATS[format], statistics, aimed=True)
    assert all(
        relative_error(own @ first, wanted @ first) < 0.03
        for own, wanted in zip(codes.dequantize(), weight, strict=True)
    )
