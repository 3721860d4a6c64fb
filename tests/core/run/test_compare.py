import copy
import sys
import threading
from dataclasses import replace

import pytest
import torch
from command_line import Project
from fake_backends import install_backend
from pretrained_folders import character_tokenizer, tiny_transformer
from torch import nn

import qplug
from qplug.run.inspection import Candidate
from qplug.run.measure_model import ModelMeter


def small_model():
    return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 8))


def values(result):
    return {name: metric.value for name, metric in result.metrics.items()}


@pytest.fixture(autouse=True)
def copying(monkeypatch):
    install_backend(monkeypatch, "copy", quantize_layer=lambda layer: copy.deepcopy(layer))


@pytest.mark.extended
def test_a_plain_script_with_a_local_class(tmp_path):
    project = Project(tmp_path)
    project.write(
        "script.py",
        """
        import torch, qplug

        def main():
            class Local(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layer = torch.nn.Linear(64, 64)

                def forward(self, x, *, scale):
                    return {"out": self.layer(x) * scale}

            model = Local()
            before = model.layer.weight.clone()
            inputs = {"x": torch.randn(8, 64), "scale": 2}
            report = qplug.compare(model, inputs, ["dense", "sparse"], repeats=2)
            print([row.status for row in report.results], torch.equal(model.layer.weight, before))

        main()
        """,
    )
    done = project.run("script.py", [sys.executable])
    assert (done.stdout, done.stderr) == ("['ok', 'ok', 'ok'] True\n", "")


def test_model_inputs_and_generator_are_left_as_they_were(monkeypatch):
    def vandal(layer):
        layer.weight.zero_()
        return copy.deepcopy(layer)

    install_backend(monkeypatch, "vandal", quantize_layer=vandal)
    model, x = nn.Sequential(nn.ReLU(inplace=True), *small_model()), torch.randn(4, 32)
    before, x_before, generator = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    _, damaged, equal = qplug.compare(model, x, "vandal,copy", repeats=2).results
    assert model.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(x, x_before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert any("badly damaged" in warning for warning in damaged.warnings)
    assert (values(equal)["rel_error"], values(equal)["psnr_db"]) == (0, 100)


def test_a_model_that_draws_noise_or_overwrites_its_input_is_compared_fairly():
    class Unruly(nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(-1)) + torch.randn(8)

    _, row = qplug.compare(Unruly(*small_model()), torch.randn(4, 32), ["copy"], repeats=2).results
    assert values(row)["rel_error"] == 0


@pytest.mark.parametrize(
    ("replace", "reason"),
    [
        (lambda layer: sys.exit(3), "SystemExit: 3"),
        (lambda layer: nn.Linear(layer.in_features, 1), "shapes"),
    ],
)
def test_a_faulty_backend_costs_its_own_row(monkeypatch, replace, reason):
    install_backend(monkeypatch, "faulty", quantize_layer=replace)
    _, faulty, good = qplug.compare(
        small_model(), torch.randn(4, 32), "faulty:include=3,copy", repeats=1
    ).results
    assert (faulty.status, good.status) == ("failed", "ok")
    assert reason in faulty.reason


def test_a_backend_that_cannot_be_saved_has_a_good_row_that_says_why(monkeypatch):
    class Unlisted(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.hidden = [copy.deepcopy(layer)]

        def forward(self, x):
            return self.hidden[0](x)

    install_backend(monkeypatch, "unlisted", quantize_layer=lambda layer: Unlisted(layer))
    baseline, row = qplug.compare(small_model(), torch.randn(4, 32), ["unlisted"], repeats=1).results
    assert values(row)["weight_bytes"] == values(baseline)["weight_bytes"]
    assert list(row.absent) == ["disk_bytes", "load_s"]
    assert "qplug_load_layer" in row.absent["disk_bytes"]


def test_a_variant_that_changes_nothing_is_skipped():
    _, row = qplug.compare(small_model(), torch.randn(4, 32), ["dense:min_k=640"], repeats=1).results
    assert (row.status, row.metrics) == ("skipped", {})
    assert row.layers.skipped == {"fewer than 640 input features": 2}


def test_an_iterator_of_calibration_batches_serves_every_variant():
    batches = (torch.randn(16, 32) for _ in range(2))
    _, *rows = qplug.compare(small_model(), torch.randn(4, 32), "dense,sparse", batches, repeats=1).results
    assert all("calibrated on your batches" in row.notes for row in rows)


def test_compile_times_the_compiled_variant_against_the_eager_baseline(monkeypatch):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: real(model, backend=record))
    baseline, row = qplug.compare(small_model(), torch.randn(4, 32), "copy:compile=true", repeats=1).results
    assert (baseline.implementation, row.implementation) == ("torch", "copy, compiled")
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_with_computed_weights_is_copied_even_in_inference_mode():
    model = small_model()
    nn.utils.weight_norm(model[0])
    with torch.inference_mode():
        _, row = qplug.compare(model, torch.randn(4, 32), ["dense"], repeats=1).results
    assert (row.status, row.absent) == ("ok", {})


def test_a_wrong_call_raises():
    with pytest.raises(qplug.UsageError, match="did you mean 'dense'"):
        qplug.compare(small_model(), torch.randn(4, 32), ["dnese"])
    with pytest.raises(qplug.QplugError, match="fails on its inputs"):
        qplug.compare(small_model(), torch.randn(4, 31), ["dense"])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 64, 512, 4096])
def test_an_equal_copy_measures_as_equal(rows):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    _, row = qplug.compare(model, torch.randn(rows, 256), ["copy"]).results
    assert row.metrics["speedup"].value == pytest.approx(1, rel=0.1)


def test_calibration_may_name_its_source():
    calibration = qplug.Calibration([torch.randn(8, 32)], "last week's requests")
    report = qplug.compare(small_model(), torch.randn(4, 32), ["dense"], calibration, repeats=1)
    assert "calibrated on last week's requests" in report.results[1].notes


def test_a_copy_that_calls_the_float_layers_is_no_perfect_match():
    model = nn.Sequential(nn.Linear(32, 8))
    model.forward = lambda input: model[0](input)
    input = torch.randn(4, 32)
    with pytest.raises(qplug.QplugError, match="closure"):
        qplug.compare(model, input, ["dense"], repeats=1)
    # What the worker of `qplug run` does, where the baseline is the model itself.
    meter = ModelMeter(qplug.Workload(model, (input,)), qplug.Settings(), torch.device("cpu"), [], repeats=1)
    with pytest.raises(qplug.QplugError, match="closure"):
        meter.variant(Candidate("dense"))
    assert model(input).shape == (4, 8)


def test_a_model_that_cannot_be_copied_is_told_why_that_matters():
    model = small_model().eval()
    model.lock = threading.Lock()
    workload = qplug.Workload(model, (torch.randn(4, 32),))
    with pytest.raises(qplug.QplugError, match=r"deep copies.*lock"):
        ModelMeter(workload, qplug.Settings(), torch.device("cpu"), []).variant(Candidate("dense"))


def test_a_language_model_gets_the_metrics_of_run():
    model, tokenizer = tiny_transformer("llama"), character_tokenizer()
    tokens = torch.randint(4, 99, (2, 16))
    workload = replace(
        qplug.text_workload(model, tokenizer, qplug.Settings()), evaluation=[{"input_ids": tokens}]
    )
    variants = ["int4:method=nearest"]
    plain = qplug.compare(model, tokens, variants, repeats=1).results[1]
    baseline, whole = qplug.compare(workload, variants, repeats=1).results

    for name in ("perplexity", "kl", "top1_agreement"):
        assert plain.metrics[name] == whole.metrics[name]
    assert {"decode_tokens_per_s", "decode_speedup"} <= plain.metrics.keys()
    prompt = tokenizer(baseline.generations[0].prompt, return_tensors="pt")["input_ids"]
    written = model.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :]
    assert baseline.generations[0].text == tokenizer.decode(written, skip_special_tokens=True)
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear


def test_a_workloads_calibration_is_made_once():
    made = []

    def calibration():
        made.append(True)
        return qplug.Calibration(iter([torch.randn(300, 32)]), "noise")

    workload = qplug.Workload(small_model(), torch.randn(8, 32), calibration=calibration)
    report = qplug.compare(workload, variants="int8,int8-sparse", repeats=1)
    assert ["calibrated on noise" in result.notes for result in report.results] == [False, True, True]
    assert made == [True] and workload.model.training
    with pytest.raises(qplug.UsageError, match="write qplug"):
        qplug.compare(workload.model, ["int8"])


@pytest.mark.parametrize("tied", [False, True])
def test_any_backends_row_says_when_float_embeddings_are_most_of_the_file(tied):
    import transformers

    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=999, tie_word_embeddings=tied)
    workload = qplug.Workload(transformers.GPT2LMHeadModel(config), (torch.arange(8)[None],))
    variants = ["fp8", "int4:protect=false:exclude=lm_head", "dense:embeddings=true"]
    results = qplug.compare(workload, variants, repeats=1).results
    assert [result.status for result in results] == ["ok"] * 4
    said = [any("embeddings are most of the file" in each for each in row.warnings) for row in results]
    assert said == [False, True, True, False]


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_an_encoder_decoder_is_timed_on_decoding_too(kind):
    import transformers
    from pretrained_folders import character_tokenizer, tiny_transformer

    if kind == "t5":
        model = tiny_transformer(kind)
        model.generation_config.decoder_start_token_id = 0
        workload = qplug.text_workload(model, character_tokenizer(), qplug.Settings(seq_len=8))
    else:
        config = transformers.WhisperConfig(
            vocab_size=64, d_model=24, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32,
            decoder_ffn_dim=32, max_source_positions=8, pad_token_id=0, bos_token_id=1, eos_token_id=2,
            decoder_start_token_id=1, begin_suppress_tokens=None,
        )  # fmt: skip
        call = {"input_features": torch.randn(1, 80, 16), "decoder_input_ids": torch.ones(1, 4).long()}
        workload = qplug.Workload(transformers.WhisperForConditionalGeneration(config), (), call, "speech")
    row = qplug.compare(workload, ["float"], repeats=1).results[1]
    assert {"decode_speedup", "decode_tokens_per_s"} <= row.metrics.keys(), row.absent
    assert len(row.generations) == (3 if kind == "t5" else 0)


@pytest.mark.parametrize(
    ("default", "uncalibrated", "insistent"),
    [
        ("dense", "dense:smooth=false", "dense:smooth=true"),
        ("int4", "int4:method=nearest", "int4:method=gptq"),
        ("sparse", "sparse:smooth=false:prune=magnitude", "sparse:prune=sparsegpt"),
    ],
)
def test_only_noise_is_calibrated_on_noise_and_only_for_a_variant_that_insists(
    default, uncalibrated, insistent
):
    model = nn.Sequential(nn.Linear(128, 64))
    rows = torch.randn(64, 128)
    real = rows * torch.logspace(-1, 2, 128)
    _, skipped = qplug.compare(model, real, [insistent], repeats=1).results
    assert skipped.status == "skipped" and "needs calibration data" in skipped.reason
    _, *results = qplug.compare(model, rows, [default, uncalibrated, insistent], repeats=1).results
    errors = [result.metrics["rel_error"].value for result in results]
    assert errors[0] == errors[1] != errors[2]
    said = [[each.partition(",")[0] for each in row.warnings if "random" in each] for row in results]
    assert said == [["not calibrated"], [], ["calibrated on random inputs"]]
