import pytest
import torch

from qplug_bsr.pruning import blocks_to_keep
from qplug_kernels.bsr.weight import BsrWeight


def output_error(weight, mask, inputs):
    return (inputs @ (weight - BsrWeight.from_dense(weight, 16, mask).to_dense()).T).norm()


def hessian_of(inputs):
    return 2 * inputs.T @ inputs / len(inputs)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("sparsity", "kept"), [(0, 35), (0.2, 28), (0.51, 17), (0.999, 1), (1, 0)])
def test_the_share_of_blocks_is_met(sparsity, kept, calibrated):
    hessian = hessian_of(torch.randn(50, 100)) if calibrated else None
    mask = blocks_to_keep(torch.randn(70, 100), 16, sparsity, hessian)
    assert (mask.shape, mask.sum()) == ((5, 7), kept)


def test_magnitude_ranks_over_the_whole_layer_without_overflow():
    sizes = torch.tensor([[1.0, 2, 3], [60000, 4, 50000]])
    weight = torch.kron(sizes, torch.ones(16, 16)).half()
    assert blocks_to_keep(weight, 16, 0.5).tolist() == [[False] * 3, [True] * 3]
    assert torch.equal(blocks_to_keep(weight, 16, 5 / 6), sizes == 60000)


def test_small_weights_on_strong_inputs_outrank_large_ones_on_weak_inputs():
    weight = torch.randn(32, 32) * torch.tensor([0.1, 1]).repeat_interleave(16)
    inputs = torch.randn(200, 32) * torch.tensor([100, 1]).repeat_interleave(16)
    assert blocks_to_keep(weight, 16, 0.5).tolist() == [[False, True]] * 2
    assert blocks_to_keep(weight, 16, 0.5, hessian_of(inputs)).tolist() == [[True, False]] * 2


def test_the_ranking_is_that_of_removing_each_block_and_measuring():
    weight, inputs = torch.randn(40, 70), torch.randn(300, 5) @ torch.randn(5, 70)
    all_but_one = ~torch.eye(15, dtype=torch.bool).view(15, 3, 5)
    errors = torch.stack([output_error(weight, mask, inputs) for mask in all_but_one])
    for pruned in range(15):
        kept = blocks_to_keep(weight, 16, pruned / 15, hessian_of(inputs))
        assert torch.equal(kept.flatten(), errors >= errors.sort().values[pruned])


def test_calibration_lowers_the_error_on_unseen_inputs():
    weight = torch.randn(100, 200)
    mixing = torch.randn(20, 200) * torch.randn(200).exp()
    seen, unseen = (torch.randn(2, 400, 20) + 1) @ mixing
    calibrated = output_error(weight, blocks_to_keep(weight, 16, 0.5, hessian_of(seen)), unseen)
    assert calibrated < output_error(weight, blocks_to_keep(weight, 16, 0.5), unseen)


def test_inputs_that_were_never_seen_leave_the_ranking_to_magnitude():
    weight = torch.randn(64, 64)
    assert torch.equal(blocks_to_keep(weight, 16, 0.5, torch.zeros(64, 64)), blocks_to_keep(weight, 16, 0.5))
