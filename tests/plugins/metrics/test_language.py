import contextlib
import copy
import shutil
import types

import pytest
import torch
from pretrained_folders import build, tiny_transformer
from torch.distributions import Categorical, kl_divergence

import qplug
from qplug_metrics import language_hooks


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def measure(subject, baseline, batches, **fields):
    workload = qplug.Workload(baseline, kwargs=batches[0], task="causal-lm", evaluation=batches, **fields)
    return {metric.name: metric for metric in language_hooks.qplug_measure(subject, workload, baseline)}


def test_perplexity_and_kl_match_their_definitions():
    baseline, tokens = tiny_transformer("llama"), torch.randint(99, (9, 20))
    subject = copy.deepcopy(baseline)
    subject.model.layers[0].mlp.down_proj.weight.mul_(0.5)
    metrics = measure(subject, baseline, [{"input_ids": window} for window in tokens.split(1)])

    assert metrics["perplexity"].value == pytest.approx(
        subject(tokens, labels=tokens).loss.exp().item(), rel=1e-5
    )
    predictions = [Categorical(logits=model(tokens).logits[:, :-1]) for model in (baseline, subject)]
    by_window = kl_divergence(*predictions).mean(1)
    assert metrics["kl"].value == pytest.approx(by_window.mean().item(), rel=1e-4)
    assert metrics["kl"].stderr == pytest.approx(by_window.std().item() / 3, rel=1e-4)
    same = predictions[0].logits.argmax(-1) == predictions[1].logits.argmax(-1)
    assert metrics["top1_agreement"].value == pytest.approx(same.double().mean().item())
    assert all(
        metrics[name].low < metrics[name].value < metrics[name].high for name in ("kl", "top1_agreement")
    )


def test_padding_is_not_scored():
    model, tokens = tiny_transformer("gpt2"), torch.randint(99, (1, 12))
    padded = measure(model, model, [{"input_ids": tokens, "attention_mask": (torch.arange(12) < 7)[None]}])
    plain = measure(model, model, [{"input_ids": tokens[:, :7]}])
    assert padded["perplexity"].value == pytest.approx(plain["perplexity"].value, rel=1e-5)
    assert "kl" not in plain


@pytest.mark.parametrize(("windows_in_a_turn", "turns"), [(100, 1), (2, 3)])
def test_models_that_take_turns_trade_places_seldom(monkeypatch, windows_in_a_turn, turns):
    subject, baseline, places = tiny_transformer("llama"), tiny_transformer("gpt2"), []
    batches = [{"input_ids": window} for window in torch.randint(99, (5, 1, 20))]
    together = measure(subject, baseline, batches)

    @contextlib.contextmanager
    def trading(*models):
        places.append(baseline)
        yield True
        places.append(subject)

    def check_place(model, args):
        assert places[-1] is model

    for model in (subject, baseline):
        model.register_forward_pre_hook(check_place)
    monkeypatch.setattr(qplug, "baseline_in_place", trading)
    window_bytes = 19 * baseline.config.vocab_size * 4
    monkeypatch.setattr("qplug_metrics.references._MAX_TURN_BYTES", windows_in_a_turn * window_bytes)
    assert measure(subject, baseline, batches) == together
    assert places.count(baseline) == turns


class Served(qplug.LanguageSession):
    def score(self, windows, context, original):
        self.originals = [original(window) for window in windows]
        return [qplug.WindowScore(1.0, 0.1, 1.0)] * len(windows)


@pytest.mark.parametrize(("free_bytes", "calls"), [(2**30, 3), (2**16, 6)])
def test_the_rows_of_a_runtime_share_the_originals_predictions(monkeypatch, tmp_path, free_bytes, calls):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free_bytes))
    baseline, tokens, called = tiny_transformer("llama"), torch.randint(99, (3, 1, 20)), []
    expected = [baseline(window).logits[0, 10:-1].log_softmax(-1) for window in tokens]
    baseline.register_forward_pre_hook(lambda *_: called.append(True))
    fields = {"scratch": str(tmp_path), "details": {"context_share": 0.5}}
    for _ in range(2):
        measure(session := Served("a server"), baseline, [{"input_ids": each} for each in tokens], **fields)
        torch.testing.assert_close(session.originals, expected, atol=0, rtol=0)
    assert len(called) == calls


@pytest.mark.hub
@pytest.mark.slow
def test_the_perplexity_of_smollm2_on_wikitext(shared_data):
    data = shared_data / "wikitext-eval.txt"
    workload = build("HuggingFaceTB/SmolLM2-135M-Instruct", data=data, seq_len=512, samples=8)
    metrics = measure(workload.model, workload.model, workload.evaluation)
    assert metrics["perplexity"].value == pytest.approx(23.441, abs=0.005)
