import pytest
import torch

import qplug


def correlated_hessian(features):
    inputs = torch.randn(4 * features, features) @ torch.randn(features, features)
    return inputs.T @ inputs


@pytest.mark.parametrize(("features", "width"), [(300, 1), (7, 1), (264, 4), (160, 16)])
def test_each_step_gets_the_best_columns_given_those_settled_before(features, width):
    weight, hessian = torch.randn(features, 5), correlated_hessian(features)
    seen, settled = torch.empty_like(weight), torch.empty_like(weight)

    def settle(first, pending):
        assert first + len(pending) == min(features, (first // 16 + 1) * 16)
        seen[first : first + width] = pending[:width]
        settled[first : first + width] = pending[:width].round()
        return settled[first : first + width]

    qplug.feed_errors_back(weight.clone(), qplug.inverse_hessian_factor(hessian, 0.1), settle, width)
    damped = (hessian + 0.1 * hessian.diagonal().mean() * torch.eye(features)).double()
    for first in range(0, features, 3 * width):
        errors = (weight - settled)[:first].double()
        best = weight[first:] + torch.linalg.solve(damped[first:, first:], damped[first:, :first] @ errors)
        torch.testing.assert_close(seen[first : first + width], best[:width].float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("features", "width"), [(6, 3), (6, 4), (6, 0)])
def test_a_width_that_does_not_fit_is_refused(features, width):
    with pytest.raises(qplug.UsageError, match="width must divide"):
        qplug.feed_errors_back(torch.ones(features, 2), torch.eye(features), pytest.fail, width)
