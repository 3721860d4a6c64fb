import pytest
import torch
from torch import nn

from qplug.methods import distillation
from qplug.methods.distillation import Trainable, divergence, squared_error, train


def test_rounding_passes_its_gradient_straight_through():
    values = torch.tensor([-9.2, -0.4, 2.6, 8.0], requires_grad=True)
    rounded = Trainable.rounded(values, -8, 7)
    rounded.backward(torch.arange(4.0))
    assert rounded.tolist() == [-8, 0, 3, 7]
    assert values.grad.tolist() == [0, 1, 2, 3]


def test_the_divergence_and_its_gradient_are_torchs_own(monkeypatch):
    monkeypatch.setattr(distillation, "_LOGITS", 40)
    ours, theirs = torch.randn(2, 7, 11, requires_grad=True), torch.randn(2, 7, 11)
    expected = nn.functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="sum") / 14
    found = divergence({"logits": ours}, (torch.tensor(1.0), theirs))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * found, ours), torch.autograd.grad(3 * expected, ours))


@pytest.mark.parametrize("loss", [divergence, squared_error])
def test_masked_scores_cost_nothing_and_a_nan_shows(loss):
    scores = torch.tensor([[1.0, 2.0, -torch.inf]])
    assert loss((scores.clone(),), (scores,)) == 0
    assert loss((torch.tensor([[1.0, torch.nan, -torch.inf]]),), (scores,)).isnan()


def test_training_drops_a_step_that_is_not_finite():
    value = nn.Parameter(torch.ones(1))
    reports = list(
        train({value: 0.1}, 45, lambda step: [value.square().sum() * (torch.nan if step == 1 else 1)])
    )
    assert [done for done, _ in reports] == [10, 20, 30, 40, 45]
    assert value.abs() < 0.5
