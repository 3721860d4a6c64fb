import pytest
import torch

from qplug_kernels.spqr.reference import decode
from qplug_kernels.spqr.validation import check_packed
from qplug_spqr import grids, quantizer
from qplug_spqr.options import SpqrOptions
from qplug_spqr.quantizer import quantize_weight

calibrated = pytest.mark.parametrize("calibrated", [False, True])


def correlated_inputs(features):
    return torch.randn(2000, 24) @ torch.randn(24, features) * torch.rand(features) + 0.3 * torch.randn(
        2000, features
    )


def quantized(weight, calibrated=False, **options):
    """Also checks that what the quantizer writes can be loaded."""
    inputs = correlated_inputs(weight.shape[1])
    packed = quantize_weight(weight, inputs.T @ inputs if calibrated else None, SpqrOptions(**options))
    return check_packed(*weight.shape, packed.tensors())


def error(packed, weight):
    return (decode(packed).float() - weight).norm() / weight.norm()


def test_error_feedback_lowers_the_output_error_in_activation_order():
    weight, inputs = torch.randn(64, 304), correlated_inputs(304)
    hessian = inputs.T @ inputs
    given = weight.clone(), hessian.clone()
    plain, fed = (quantize_weight(weight, each, SpqrOptions()) for each in (None, hessian))
    plain_error, fed_error = ((inputs @ (decode(each).float() - weight).T).norm() for each in (plain, fed))
    assert fed_error < 0.5 * plain_error
    assert (hessian.diagonal()[fed.permutation()].diff() <= 0).all()
    assert plain.in_perm is None
    assert torch.equal(weight, given[0]) and torch.equal(hessian, given[1])


def test_feeding_errors_back_in_blocks_changes_only_the_rounding(monkeypatch):
    weight, inputs = torch.randn(32, 160), correlated_inputs(160)
    blocked = quantize_weight(weight, inputs.T @ inputs, SpqrOptions())
    monkeypatch.setattr("qplug.methods.error_feedback._BLOCK", 16)
    at_once = quantize_weight(weight, inputs.T @ inputs, SpqrOptions())
    assert (blocked.unpack_dense().weights == at_once.unpack_dense().weights).float().mean() > 0.95


def test_uncorrelated_inputs_give_what_no_calibration_does(monkeypatch):
    monkeypatch.setattr(quantizer, "_GROUPS_AT_ONCE", 100)
    weight = torch.randn(40, 80)
    plain, fed = (quantize_weight(weight, each, SpqrOptions()) for each in (None, 3 * torch.eye(80)))
    assert torch.equal(decode(plain), decode(fed))


def test_outliers_go_to_the_columns_that_matter():
    importance = torch.ones(128)
    importance[40:44] = 1000
    packed = quantize_weight(torch.randn(64, 128), importance.diag(), SpqrOptions(damping=0))
    columns = packed.permutation()[packed.unpack_outliers().columns]
    assert (importance[columns] > 1).float().mean() > 0.9


def test_an_outlier_decodes_to_its_own_value_and_spares_its_group():
    weight = torch.randn(32, 64)
    weight[5, 17] = 30
    decoded = decode(quantized(weight)).float()
    assert decoded[5, 17] == 30
    assert (decoded - weight)[5, 16:32].abs().max() < 0.6


def test_suspects_are_those_of_leaving_out_each_weight_in_turn():
    groups, importance = torch.randn(16, 200) ** 3, torch.rand(16, 1)

    def cost(kept):
        rest = groups[kept]
        return grids._costs(rest, *grids._fit(*rest.aminmax(dim=0)), importance[kept]).sum(0)

    savings = torch.stack([cost(torch.arange(16) >= 0) - cost(torch.arange(16) != i) for i in range(16)])
    assert torch.equal(grids._suspects(groups, importance, 0.05), savings > 0.05)


def test_searching_the_codes_beats_taking_the_nearest(monkeypatch):
    weight = torch.randn(64, 128)
    searched = error(quantized(weight, threshold=100), weight)
    monkeypatch.setattr(grids, "_REACH", 0)
    assert searched < 0.95 * error(quantized(weight, threshold=100), weight)


@calibrated
def test_a_higher_threshold_gives_fewer_outliers(calibrated):
    weight = torch.randn(64, 128)
    counts = [quantized(weight, calibrated, threshold=each).outlier_count() for each in (0.02, 0.1, 1e6)]
    assert counts[0] > counts[1] > counts[2] == 0


@calibrated
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (7, 100), (33, 17)])
@pytest.mark.parametrize("scale", [1e-3, 1, 2000])
def test_any_shape_and_scale(shape, scale, calibrated):
    weight = torch.randn(shape).clamp(-4, 4) * scale
    assert error(quantized(weight, calibrated, layout="ptcsr"), weight) < 0.35


@calibrated
def test_zero_constant_and_equal_rows(calibrated):
    weight = torch.randn(48, 64)
    weight[3], weight[16:32], weight[32:] = 0, 0.7, weight[0]
    packed = quantized(weight, calibrated)
    assert not decode(packed)[3].any()
    # Within a step of a grid from 0 to the constant.
    assert (decode(packed)[16:32] - 0.7).abs().max() < 0.7 / 7
    assert error(packed, weight) < 0.25
    assert not decode(quantized(torch.zeros(16, 32), calibrated)).any()


@pytest.mark.parametrize("tokens", [0, 1])
def test_singular_hessians_and_dead_channels_keep_their_weights(tokens):
    weight, inputs = torch.randn(32, 64), torch.randn(tokens, 64)
    inputs[:, :20] = 0
    packed = quantize_weight(weight, inputs.T @ inputs, SpqrOptions())
    assert error(packed, weight) < 0.3
