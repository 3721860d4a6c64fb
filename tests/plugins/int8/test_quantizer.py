import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import qplug
from qplug_int8.options import DenseOptions, SparseOptions
from qplug_int8.pruning import largest_pairs, pad_to_groups
from qplug_int8.quantizer import quantize_weight, smoothing_scale
from qplug_kernels.int8 import packing
from qplug_kernels.int8.packing import check_contents, dequantize

NO_DATA = qplug.Statistics()
SPARSEGPT = SparseOptions(prune="sparsegpt")


def decoded(weight, options, statistics=NO_DATA):
    weights = quantize_weight(weight, options, statistics)
    check_contents(weights)
    return dequantize(weights).transpose(1, 2).reshape(weight.shape)


def hessian_of(rows):
    return 2 * rows.T @ rows / len(rows)


def correlated_rows(count, features):
    rows = torch.randn(count, features // 4) @ torch.randn(features // 4, features)
    return (rows + 0.3 * torch.randn(count, features)) * (0.2 + torch.rand(features))


def output_error(rows, weight, approximation):
    return (rows @ (weight - approximation).flatten(1).T).norm() / (rows @ weight.flatten(1).T).norm()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 9), st.integers(1, 140), st.sampled_from([(), (1, 1), (3, 2)]), st.booleans())
def test_rounding_is_within_half_a_step(outputs, channels, kernel_size, transposed):
    weight = torch.randn(outputs, channels, *kernel_size)
    if transposed:
        weight = weight.transpose(0, 1).contiguous().transpose(0, 1)
    error = (decoded(weight, DenseOptions(rotate=False)) - weight).abs().flatten(1).amax(1)
    assert (error <= 0.5001 * weight.abs().flatten(1).amax(1) / 127).all()


def test_magnitude_keeps_the_two_largest_whatever_the_ties():
    groups = torch.tensor(list(itertools.product([0.0, -1.0, 2.0, -3.0], repeat=4)))
    ranks = groups.abs().argsort(descending=True, stable=True).argsort()
    assert torch.equal(largest_pairs(groups), ranks < 2)


@pytest.mark.parametrize("shape", [(6, 10), (6, 10, 3, 3)])
def test_magnitude_prunes_along_the_channels_of_the_unsmoothed_weight(shape):
    weight = torch.randn(shape)
    statistics = qplug.Statistics(amax=1 + 9 * torch.rand(10), weight_amax=torch.ones(10))
    kept = largest_pairs(pad_to_groups(weight.movedim(1, -1)))[..., :10].movedim(-1, 1)
    pruned = decoded(weight, SparseOptions(prune="magnitude"), statistics)
    # Smoothing widens the weights' range by at most 10 to the power of alpha.
    half_step = 0.5 * 10 ** (0.5 if len(shape) == 2 else 0.75) * weight.abs().max() / 127
    torch.testing.assert_close(pruned, weight * kept, atol=half_step, rtol=0)


@pytest.mark.parametrize("options", [DenseOptions(), SparseOptions()])
def test_the_size_of_the_temporaries_changes_nothing(monkeypatch, options):
    weight = torch.randn(11, 70).half()
    whole = decoded(weight, options)
    monkeypatch.setattr(packing, "_CPU_BLOCK_ELEMENTS", 210)
    assert torch.equal(decoded(weight, options), whole)


def test_smoothing_gives_inputs_and_weights_the_same_ranges():
    amax, weight_amax = torch.tensor([1.0, 100, 2, 1]), torch.tensor([0.1, 0.1, 0.4, 0.2])
    scale = smoothing_scale(amax, weight_amax, alpha=0.5)
    ratio = (amax * scale) / (weight_amax / scale)
    torch.testing.assert_close(ratio, ratio[0].expand(4))
    assert scale.max() == 1


def test_a_channel_that_calibration_missed_is_barely_boosted():
    scale = smoothing_scale(torch.tensor([0, 1e-9, 1, 1, 1]), torch.ones(5), alpha=0.5)
    assert scale.tolist() == [1, 1, 0.5, 0.5, 0.5]
    assert smoothing_scale(torch.zeros(3), torch.zeros(3), alpha=0.5).tolist() == [1, 1, 1]


def test_sparsegpt_loses_far_less_than_magnitude():
    rows, weight = correlated_rows(2000, 262), torch.randn(24, 262)
    statistics = qplug.Statistics(rows.abs().amax(0), hessian_of(rows), weight.abs().amax(0))
    before = statistics.hessian.clone(), weight.clone()
    pruned = decoded(weight, SPARSEGPT, statistics)
    assert ((pad_to_groups(pruned) != 0).view(24, -1, 4).sum(2) <= 2).all()
    assert output_error(rows, weight, pruned) < 0.5 * output_error(
        rows, weight, decoded(weight, SparseOptions())
    )
    assert torch.equal(statistics.hessian, before[0])
    assert torch.equal(weight, before[1])


@pytest.mark.gpu
def test_sparsegpt_keeps_fp64_off_the_gpu_as_apples_has_none():
    devices = set()

    class RecordFp64(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.dtype == torch.float64:
                devices.add(result.device.type)
            return result

    rows, weight = correlated_rows(500, 64).cuda(), torch.randn(8, 64).cuda()
    statistics = qplug.Statistics(rows.abs().amax(0), hessian_of(rows), weight.abs().amax(0))
    with RecordFp64():
        quantize_weight(weight, SPARSEGPT, statistics)
    assert devices == {"cpu"}


def test_sparsegpt_reads_a_convolutions_hessian_in_its_order():
    images = functional.avg_pool2d(correlated_rows(8 * 144, 10).view(8, 12, 12, 10).movedim(3, 1), 2, 1)
    rows, weight = functional.unfold(images, 3).transpose(1, 2).flatten(0, 1), torch.randn(12, 10, 3, 3)
    pruned = decoded(weight, SPARSEGPT, qplug.Statistics(hessian=hessian_of(rows)))
    assert output_error(rows, weight, pruned) < 0.3 * output_error(
        rows, weight, decoded(weight, SparseOptions())
    )


def test_a_single_group_gets_the_best_of_its_six_patterns():
    rows, weight = torch.randn(500, 4) @ (torch.eye(4) + 0.5 * torch.randn(4, 4)), torch.randn(50, 4)
    hessian = hessian_of(rows)
    root = torch.linalg.cholesky(hessian + 0.01 * hessian.diagonal().mean() * torch.eye(4)).T
    target = root @ weight.T
    fits = (root[:, pair] for pair in itertools.combinations(range(4), 2))
    best = torch.stack([(fit @ fit.pinverse() @ target - target).norm(dim=0) for fit in fits]).amin(0)
    pruned = decoded(weight, SPARSEGPT, qplug.Statistics(hessian=hessian))
    torch.testing.assert_close((root @ pruned.T - target).norm(dim=0), best, atol=0.02, rtol=0)


def test_sparsegpt_makes_up_for_the_rounding_too():
    rows, weight = correlated_rows(2000, 256), torch.randn(24, 256)
    weight *= largest_pairs(weight)
    pruned = decoded(weight, SPARSEGPT, qplug.Statistics(hessian=hessian_of(rows)))
    assert output_error(rows, weight, pruned) < 0.7 * output_error(
        rows, weight, decoded(weight, SparseOptions())
    )


@pytest.mark.parametrize("count", [0, 1, 3])
def test_sparsegpt_takes_singular_hessians_dead_channels_and_zero_rows(count):
    rows, weight = torch.randn(count, 30), torch.randn(5, 30)
    rows[:, 7:13], weight[2] = 0, 0
    pruned = decoded(weight, SPARSEGPT, qplug.Statistics(hessian=rows.T @ rows))
    assert not pruned[2].any()
    assert (pruned - weight).norm() < weight.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [DenseOptions(), SparseOptions()])
def test_a_gpu_quantizes_to_the_same_weights(options):
    weight = torch.randn(70, 130, 3, 3).half()
    assert torch.equal(decoded(weight.cuda(), options).cpu(), decoded(weight, options))


@pytest.mark.gpu
def test_sparsegpt_is_as_good_on_a_gpu():
    rows, weight = correlated_rows(2000, 262), torch.randn(24, 262)
    on_cpu, on_gpu = (
        decoded(weight.to(device), SPARSEGPT, qplug.Statistics(hessian=hessian_of(rows).to(device))).cpu()
        for device in ("cpu", "cuda")
    )
    assert output_error(rows, weight, on_gpu) < 1.05 * output_error(rows, weight, on_cpu)
