import pytest
import torch
from language_models import language_model

import qplug
from qplug.measure import generation
from qplug.measure.clocks import Effort
from qplug.run.decoding import DecodingMeter, time_eager_decoding
from qplug.run.measure_model import ModelMeter
from qplug.run.row import Row


def workload_of(model, **settings):
    return qplug.text_workload(model, None, qplug.Settings(**settings))


@torch.no_grad()
def measured(workload, subject):
    meter, row = DecodingMeter(workload, subject, Effort(repeats=2, seconds=0)), Row("subject")
    meter.add_to(row, meter.time([subject, workload.model]))
    return row


def takes_time(monkeypatch, subject, baseline):
    now = [0.0]

    def takes(prompt_s, step_s):
        def advance(module, args):
            now[0] += prompt_s if args[0].shape[1] > 1 else step_s

        return advance

    subject.model.embed_tokens.register_forward_pre_hook(takes(0.05, 0.002))
    baseline.model.embed_tokens.register_forward_pre_hook(takes(0.07, 0.005))
    monkeypatch.setattr(generation, "perf_counter", lambda: now[0])


def test_the_figures_follow_from_when_the_tokens_arrive(monkeypatch):
    workload, subject = workload_of(language_model("llama"), batch=3, seq_len=8), language_model("llama")
    takes_time(monkeypatch, subject, workload.model)
    row = measured(workload, subject)
    expected = {
        "first_token_ms": 50,
        "decode_step_ms": 2,
        "baseline_decode_step_ms": 5,
        "graphed_tokens_per_s": 1500,
        "decode_speedup": 2.5,
    }
    assert {name: metric.value for name, metric in row.metrics.items()} == pytest.approx(expected)
    assert row.metrics["decode_speedup"].low < 2.5 < row.metrics["decode_speedup"].high
    assert row.notes[0].startswith("it decoded by transformers' eager loop: ")


def test_a_cpu_times_eager_steps_beside_the_baselines(monkeypatch):
    workload, subject = workload_of(language_model("llama"), seq_len=8), language_model("llama")
    takes_time(monkeypatch, subject, workload.model)
    samples = time_eager_decoding(workload, [subject, workload.model], Effort(repeats=2, seconds=0))
    assert samples == [pytest.approx([2, 2]), pytest.approx([5, 5])]


def test_a_prompt_that_fills_the_positions_is_shortened():
    model = language_model("GPT2", max_position_embeddings=40)
    assert "decoded after 7 tokens" in measured(workload_of(model, seq_len=40), model).notes[0]


@pytest.mark.gpu
def test_a_row_has_the_figures_and_its_peak_counts_the_cache():
    model = language_model("llama", "cuda", torch.bfloat16, num_hidden_layers=8)
    workload, device = workload_of(model, batch=4, seq_len=8), model.device
    row = ModelMeter(workload, qplug.Settings(), device, [], repeats=2).baseline()
    assert {"graphed_tokens_per_s", "first_token_ms"} <= row.metrics.keys()
    assert not row.notes
    # Keys and values, of 8 layers, 4 rows, 256 slots and 64 features.
    cache_bytes = 2 * 8 * 4 * 256 * 64 * 2
    assert row.metrics["peak_memory_bytes"].value > row.metrics["weight_bytes"].value + cache_bytes
