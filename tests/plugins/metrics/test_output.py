import pytest
import torch
from torch import nn

import qplug
from qplug_metrics import output_hooks


def measure(subject, baseline, **fields):
    workload = qplug.Workload(baseline, (torch.tensor([3.0, -4.0]),), **fields)
    metrics = output_hooks.qplug_measure(subject, workload, baseline(*workload.args), baseline)
    return {metric.name: metric.value for metric in metrics}


def test_error_of_the_timed_call():
    assert measure(nn.ReLU(), nn.Identity())["rel_error"] == pytest.approx(4 / 5)


def test_evaluation_data_takes_the_place_of_the_timed_call():
    evaluation = [torch.tensor([12.0]), {"input": torch.tensor([-5.0])}]
    assert measure(nn.ReLU(), nn.Identity(), evaluation=evaluation)["rel_error"] == pytest.approx(5 / 13)


def test_the_baseline_is_not_compared_with_itself():
    model = nn.Identity()
    assert measure(model, model) == {"nonfinite": 0}
