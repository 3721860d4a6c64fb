import pytest
import torch

import qplug


def hessian_of(rows):
    return 2 * rows.T @ rows / len(rows)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_factor_is_the_upper_cholesky_factor_of_the_damped_inverse(scale):
    hessian = hessian_of(torch.randn(200, 48) * torch.logspace(-1, 1, 48)) * scale
    before = hessian.clone()
    damped = hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(48)
    expected = torch.linalg.cholesky(damped.inverse(), upper=True).float()
    factor = qplug.inverse_hessian_factor(hessian, 0.01)
    torch.testing.assert_close(factor, expected, rtol=1e-4, atol=1e-5 * expected.max().item())
    assert torch.equal(hessian, before)


@pytest.mark.parametrize("damping", [0.0, 0.01])
def test_singular_hessian_with_a_dead_channel(damping):
    rows = torch.randn(3, 64)
    rows[:, 5] = 0
    factor = qplug.inverse_hessian_factor(hessian_of(rows), damping)
    assert factor.isfinite().all() and (factor.diagonal() > 0).all()
    assert factor[5].count_nonzero() == factor[:, 5].count_nonzero() == 1


def test_indefinite_hessian_gets_more_damping():
    hessian = torch.tensor([[1.0, 1.05], [1.05, 1.0]])
    factor = qplug.inverse_hessian_factor(hessian, 0.01)
    torch.testing.assert_close((factor.T @ factor).inverse(), hessian + 0.1 * torch.eye(2))


def test_all_zero_hessian_gives_the_identity():
    assert torch.equal(qplug.inverse_hessian_factor(torch.zeros(4, 4), 0.01), torch.eye(4))


def test_nan_is_refused():
    with pytest.raises(qplug.UsageError, match="NaN"):
        qplug.inverse_hessian_factor(torch.full((2, 2), torch.nan), 0.01)
