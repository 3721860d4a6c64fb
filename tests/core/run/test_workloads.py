import types

import pluggy
import pytest
import torch
from torch import nn

import qplug
from qplug import hookspecs
from qplug.registry import Plugin
from qplug.run.workloads import build_workload

ROW = torch.ones(1, 4)


def build(hook, **flags):
    manager = pluggy.PluginManager("qplug")
    manager.add_hookspecs(hookspecs)
    module = types.ModuleType("mine")
    module.qplug_build_model = qplug.hookimpl(hook)
    manager.register(module)
    plugins = [Plugin("mine", "mine", "1.0", manager)]
    return build_workload("toy", torch.device("cpu"), torch.float32, qplug.Settings(**flags), plugins)


def test_a_model_left_in_training_mode_is_measured_in_evaluation_mode():
    workload = build(lambda ref: qplug.Workload(nn.Sequential(nn.Dropout()), (ROW,)))
    assert torch.equal(workload.model(*workload.args), ROW)


def test_a_bare_tensor_is_one_argument():
    workload = build(lambda ref: qplug.Workload(nn.Linear(4, 2), ROW, None))
    assert workload.model(*workload.args, **workload.kwargs).shape == (1, 2)


def test_a_model_on_another_device_is_not_reported_under_this_one():
    with pytest.raises(qplug.PluginError, match="built toy on meta"):
        build(lambda ref: qplug.Workload(nn.Linear(4, 2, device="meta"), (ROW,)))


def test_calibration_must_be_a_function():
    with pytest.raises(qplug.UsageError, match="must be a function"):
        build(lambda ref: qplug.Workload(nn.Linear(4, 2), (ROW,), calibration=[ROW]))


def test_flags_that_cannot_reach_the_plugin_are_marked_as_unused():
    workload = qplug.Workload(nn.Linear(4, 2), (ROW,))
    assert "takes no `settings`" in build(lambda ref: workload, seq_len=8).unused_flags["seq_len"]
    assert build(lambda settings: workload, seq_len=8).unused_flags == {}
