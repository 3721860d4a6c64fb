import sys

import pytest
import torch
from pretrained_folders import build

import qplug

SOURCE = """\
import torch, qplug
from widths_of_mine import WIDTH

def positional():
    return torch.nn.Linear(WIDTH, 2), (torch.ones(1, WIDTH),)

def named():
    return torch.nn.Linear(WIDTH, 2), {"input": torch.ones(1, WIDTH)}

def whole(settings):
    rows = torch.ones(settings.batch, WIDTH)
    calibration = lambda: qplug.Calibration([rows], "mine")
    return qplug.Workload(torch.nn.Linear(WIDTH, 2), (rows,), evaluation=[rows], calibration=calibration)

def bare():
    return torch.nn.Linear(WIDTH, 2)

def broken():
    raise KeyError("gone")
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "widths_of_mine.py").write_text("WIDTH = 3")
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


@pytest.mark.parametrize("function", ["positional", "named", "whole"])
def test_model_and_inputs_are_seeded_and_cast(file, function):
    first, second = (build(f"{file}:{function}", dtype=torch.bfloat16, batch=1) for _ in range(2))
    outputs = [each.model(*each.args, **each.kwargs) for each in (first, second)]
    assert torch.equal(*outputs) and outputs[0].dtype == torch.bfloat16
    assert not first.model.training


def test_data_of_a_workload_is_cast_too(file):
    workload = build(f"{file}:whole", dtype=torch.float16, batch=5)
    for rows in (*workload.evaluation, *workload.calibration().batches):
        assert (rows.shape, rows.dtype) == ((5, 3), torch.float16)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "name a function"),
        (":absent", "no function 'absent'; it defines bare, broken, named, positional, whole"),
        (":bare", r"must return \(model, args\).* not Linear"),
        (":broken", "line 19: KeyError: 'gone'"),
        ("x.py:build", "does not exist"),
    ],
)
def test_faults_get_one_line(file, ending, message):
    with pytest.raises(qplug.UsageError, match=message):
        build(f"{file}{ending}")


def test_a_batch_size_that_cannot_reach_the_function_is_marked_as_unused(file):
    assert "takes no `settings`" in build(f"{file}:positional", batch=32).unused_flags["batch"]
    assert build(f"{file}:whole", batch=32).unused_flags == {}


def test_a_saved_model_of_the_users_class_says_how_to_load_it(tmp_path):
    qplug.save(torch.nn.Sequential(torch.nn.Linear(3, 2)), tmp_path)
    with pytest.raises(qplug.UsageError, match="model=skeleton"):
        build(tmp_path)
