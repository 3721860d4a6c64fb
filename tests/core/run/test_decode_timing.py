import pytest
import torch
from language_models import language_model
from pretrained_folders import tiny_transformer

import qplug
from qplug.measure import generation
from qplug.measure.clocks import Effort
from qplug.run.decode_timing import DecodingMeter, eager_rate
from qplug.run.measure_model import ModelMeter
from qplug.run.row import Row


def workload_of(model, **settings):
    return qplug.text_workload(model, None, qplug.Settings(**settings))


@torch.no_grad()
def measured(workload, subject, graphs=True):
    meter = DecodingMeter(workload, subject, Effort(repeats=2, seconds=0), graphs=graphs)
    row = Row("subject")
    meter.add_to(row, meter.time([subject, workload.model]))
    return row


def takes_time(monkeypatch, subject, baseline, step_s=0.002):
    now = [0.0]

    def takes(prompt_s, step_s):
        def advance(module, args):
            now[0] += prompt_s if args[0].shape[1] > 1 else step_s

        return advance

    subject.model.embed_tokens.register_forward_pre_hook(takes(0.05, step_s))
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
    row = measured(workload, subject, graphs=False)
    assert {name: metric.samples for name, metric in row.metrics.items()} == {
        "decode_step_ms": pytest.approx((2, 2)),
        "baseline_decode_step_ms": pytest.approx((5, 5)),
        "decode_speedup": pytest.approx((2.5, 2.5)),
    }


def test_an_encoder_decoders_speed_up_is_that_of_its_whole_generate(monkeypatch):
    baseline, subject, now = tiny_transformer("t5"), tiny_transformer("t5"), [0.0]
    for part, seconds in [
        (baseline.encoder, 0.016),
        (subject.encoder, 0.08),
        (baseline.decoder, 0.003),
        (subject.decoder, 0.003),
    ]:
        part.register_forward_pre_hook(lambda *_, seconds=seconds: now.__setitem__(0, now[0] + seconds))
    monkeypatch.setattr(generation, "perf_counter", lambda: now[0])
    row = measured(workload_of(baseline, seq_len=8), subject, graphs=False)
    assert row.metrics["decode_step_ms"].value == pytest.approx(80 / 16 + 3)
    assert row.metrics["decode_speedup"].value == pytest.approx(0.5)


# transformers asks whether to stop before it hands over the newest token, so one more step is timed.
@pytest.mark.parametrize(("step_s", "steps"), [(0.002, 64), (0.3, 7 + 1), (10, 5 + 1)])
def test_the_eager_rate_counts_the_batch_and_stops_after_two_seconds(monkeypatch, step_s, steps):
    workload = workload_of(language_model("llama"), batch=3, seq_len=8)
    subject = language_model("llama")
    takes_time(monkeypatch, subject, workload.model, step_s)
    rate = eager_rate(workload, subject)
    assert rate.value == pytest.approx(3 / step_s)
    assert len(rate.samples) == steps


@pytest.mark.parametrize(("positions", "prompt", "steps"), [(64, 16, 47), (256, 32, 67)])
def test_the_eager_rate_feeds_single_tokens_after_a_short_prompt(monkeypatch, positions, prompt, steps):
    model, lengths = language_model("GPT2", max_position_embeddings=positions), []
    model.transformer.wte.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    monkeypatch.setattr(generation, "perf_counter", lambda: 1e-3 * len(lengths))
    eager_rate(
        qplug.Workload(model, (torch.randint(model.config.vocab_size, (2, 64)),), task="causal-lm"), model
    )
    assert lengths == [prompt] + [1] * steps


def test_a_model_that_cannot_generate_keeps_its_row(monkeypatch):
    model = language_model("llama")
    monkeypatch.setattr(model, "generate", lambda **_: 1 / 0)
    meter = ModelMeter(workload_of(model, seq_len=8), qplug.Settings(), model.device, [], repeats=1)
    row = meter.baseline()
    assert row.status == "ok"
    assert all("generate() failed" in row.absent[name] for name in ("decode_tokens_per_s", "decode_step_ms"))


def test_a_prompt_that_fills_the_positions_is_shortened():
    model = language_model("GPT2", max_position_embeddings=40)
    assert "decoded after 7 tokens" in measured(workload_of(model, seq_len=40), model).notes[0]


@pytest.mark.gpu
def test_a_row_has_the_figures_and_its_peak_counts_the_cache():
    model = language_model("llama", "cuda", torch.bfloat16, num_hidden_layers=8)
    workload, device = workload_of(model, batch=4, seq_len=8), model.device
    row = ModelMeter(workload, qplug.Settings(), device, [], repeats=2).baseline()
    assert {"graphed_tokens_per_s", "first_token_ms", "decode_tokens_per_s"} <= row.metrics.keys()
    assert not row.notes
    # Keys and values, of 8 layers, 4 rows, 256 slots and 64 features.
    cache_bytes = 2 * 8 * 4 * 256 * 64 * 2
    assert row.metrics["peak_memory_bytes"].value > row.metrics["weight_bytes"].value + cache_bytes
