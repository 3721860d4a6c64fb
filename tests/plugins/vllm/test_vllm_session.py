"""A session starts vLLM safely, gives exact figures, and leaves nothing behind. vLLM is a fake here."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import qplug
from qplug_vllm import hooks
from qplug_vllm.installation import find_python
from qplug_vllm.settings import environment

VOCABULARY = 50
WINDOWS = torch.randint(VOCABULARY, (2, 140), generator=torch.Generator().manual_seed(0))
ORIGINAL, NOISE = torch.randn(2, VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(1))
TABLE = ORIGINAL + NOISE / 2


@pytest.fixture
def open_model(tmp_path, monkeypatch):
    monkeypatch.setenv("QPLUG_VLLM_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("fake")))
    monkeypatch.delenv("QPLUG_VLLM_ARGS", raising=False)
    torch.save(TABLE, tmp_path / "table.pt")
    config = SimpleNamespace(max_position_embeddings=140)
    model = SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: config))

    def opened(trusted=False, **variables):
        workload = qplug.Workload(model, details={"batch": 2, "seq_len": 140, "trust_remote_code": trusted})
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return contextlib.closing(hooks.qplug_open_model(tmp_path, workload, torch.device("cpu"), tmp_path))

    return opened


def started(folder):
    return json.loads((folder / "started.json").read_text())


def is_gone(pid):
    for _ in range(500):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_scores_are_those_of_the_whole_vocabulary(open_model):
    with open_model() as session:
        scores = session.score(WINDOWS, 3, lambda window: ORIGINAL[window[3:-1]].log_softmax(-1))
        with pytest.raises(qplug.QplugError, match="vLLM predicts 50 tokens, and the original 49"):
            session.score(WINDOWS, 0, lambda window: ORIGINAL[window[:-1], 1:])
    for window, score in zip(WINDOWS, scores, strict=True):
        ours, theirs = (each[window[3:-1]].log_softmax(-1) for each in (TABLE, ORIGINAL))
        kl = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
        assert score.loss == pytest.approx(torch.nn.functional.nll_loss(ours, window[4:]).item(), rel=1e-5)
        assert score.kl == pytest.approx(kl.item(), rel=1e-5)
        assert score.agreement == (ours.argmax(-1) == theirs.argmax(-1)).sum().item() / 136


def test_logits_that_vllm_did_not_use_are_refused(open_model):
    with (
        open_model(FAKE_VLLM="other logits") as session,
        pytest.raises(qplug.QplugError, match="do not give"),
    ):
        session.score(WINDOWS, 0, lambda window: ORIGINAL[window[:-1]])


def test_prompts_and_steps_are_timed_apart(open_model):
    with open_model() as session:
        assert session.time(WINDOWS[:, :100], 8) == pytest.approx((100, 4))
        with pytest.raises(qplug.UsageError, match="lower --seq-len to 132"):
            session.time(WINDOWS, 8)


def test_a_batch_that_ran_in_parts_gives_no_time(open_model):
    with (
        open_model(FAKE_VLLM="small cache") as session,
        pytest.raises(qplug.QplugError, match="2 rows at once"),
    ):
        session.time(WINDOWS[:, :100], 8)


def test_it_starts_privately_and_ends_with_its_children(open_model, tmp_path):
    with open_model(VLLM_NO_USAGE_STATS="0", VLLM_HOST_IP="") as session:
        assert (session.implementation, session.notes) == ("vLLM 0.0.fake, cpu, bfloat16", ())
    facts = started(tmp_path)
    variables, arguments = facts["environment"], facts["arguments"]
    assert [variables[name] for name in ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE")] == [
        "1"
    ] * 3
    assert variables["VLLM_HOST_IP"] == "127.0.0.1"
    assert arguments["trust_remote_code"] is arguments["enable_prefix_caching"] is False
    assert facts["group"] == os.getpgrp()
    assert all(map(is_gone, facts["pids"]))


def test_a_port_that_others_can_reach_ends_it(open_model, monkeypatch, tmp_path):
    ask = psutil.Process.net_connections

    def as_if_open(process, kind):
        return [
            SimpleNamespace(status=each.status, laddr=SimpleNamespace(ip="::")) for each in ask(process, kind)
        ]

    monkeypatch.setattr(psutil.Process, "net_connections", as_if_open)
    with pytest.raises(qplug.QplugError, match="listened on ::, which other machines can reach"):
        open_model()
    assert all(map(is_gone, started(tmp_path)["pids"]))


def test_a_refusal_gives_its_cause(open_model, tmp_path):
    with pytest.raises(
        qplug.QplugError, match="load the model: NotImplementedError: no kernel for this scheme"
    ):
        open_model(FAKE_VLLM="refusal")
    assert all(map(is_gone, started(tmp_path)["pids"]))


def test_a_crash_gives_its_last_line(open_model, tmp_path):
    with open_model(FAKE_VLLM="crash") as session:
        for _ in range(2):
            with pytest.raises(qplug.QplugError, match="exited with status 3, after: illegal memory access"):
                session.time(WINDOWS[:, :100], 8)
    assert all(map(is_gone, started(tmp_path)["pids"]))


def test_a_build_for_another_device_is_refused(open_model):
    with pytest.raises(qplug.QplugError, match="it runs on cuda, and --device is cpu"):
        open_model(FAKE_VLLM_DEVICE="cuda")


def test_the_users_arguments_are_passed_and_noted(open_model, tmp_path):
    with open_model(trusted=True, QPLUG_VLLM_ARGS='{"enforce_eager": true}') as session:
        assert session.notes == ('vLLM ran with {"enforce_eager": true}',)
    arguments = started(tmp_path)["arguments"]
    assert arguments["trust_remote_code"] is arguments["enforce_eager"] is True


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--enforce-eager", "a JSON object"),
        ("[]", "a JSON object"),
        ('{"max_num_seqs": 1}', "sets max_num_seqs"),
    ],
)
def test_bad_arguments_are_refused(open_model, text, cause):
    with pytest.raises(qplug.UsageError, match=cause):
        open_model(QPLUG_VLLM_ARGS=text)


def test_it_sees_the_workers_gpu_alone(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert environment(Path(sys.executable), torch.device("cuda:1"))["CUDA_VISIBLE_DEVICES"] == "6"


@pytest.mark.parametrize(
    ("first_line", "folder"), [("#!{}/other/python -E", "other"), ("#!/bin/sh", "own bin")]
)
def test_the_program_leads_to_its_interpreter(tmp_path, monkeypatch, first_line, folder):
    for name in ("other", "own bin"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "python").symlink_to(sys.executable)
    (program := tmp_path / "own bin/vllm").write_text(first_line.format(tmp_path) + "\n")
    program.chmod(0o755)
    monkeypatch.delenv("QPLUG_VLLM_PYTHON", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "pip install vllm" in hooks.qplug_describe_runtime().missing
    (tmp_path / "vllm").symlink_to(program)
    assert find_python() == tmp_path / folder / "python"
    assert hooks.qplug_describe_runtime().missing is None


def test_the_variable_comes_before_this_interpreter(monkeypatch, tmp_path):
    monkeypatch.delenv("QPLUG_VLLM_PYTHON", raising=False)
    monkeypatch.syspath_prepend(Path(__file__).with_name("fake"))
    assert find_python() == Path(sys.executable)
    monkeypatch.setenv("QPLUG_VLLM_PYTHON", str(tmp_path))
    assert "which is no program" in hooks.qplug_describe_runtime().missing
