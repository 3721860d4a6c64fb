import copy

import pytest
import tiny_models
import torch
import transformers
from fake_backends import PlainInt8, install_backend
from torch import nn

import qplug
from qplug.measure.judge import LOW_COVERAGE, NO_SMALLER
from qplug.report import read_report, render, write_reports


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.MixtralForCausalLM(config).eval()


class Unknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(5, 7))
        self.parts = nn.ModuleList([nn.Conv1d(2, 2, 3), nn.Conv3d(2, 2, 1), nn.ConvTranspose2d(2, 2, 3)])
        self.memory, self.linear = nn.LSTM(4, 4), nn.Linear(32, 32)


@pytest.mark.parametrize("make", [mixtral, tiny_models.gpt2, tiny_models.t5, Unknown])
def test_every_byte_is_compressed_or_has_a_reason(make):
    model = make()
    sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    summary = qplug.quantize(model, "dense")
    compressed = sum(model.get_submodule(name).weight.numel() * 4 for name in summary.quantized)
    assert summary.coverage == compressed / sum(sizes.values())
    assert sum(summary.left_bytes.values()) == sum(sizes.values()) - compressed
    assert (LOW_COVERAGE in summary.warnings) == (summary.coverage < 0.5)


def test_experts_embeddings_and_unknown_parameters_are_named():
    left = qplug.quantize(mixtral(), "dense:exclude=*.experts.*").left_bytes
    assert next(iter(left.items())) == ("matched by exclude", 8 * 3 * 32 * 64 * 4)
    assert left["embedding tables"] == left["protected output head"] == 50 * 32 * 4
    summary = qplug.quantize(Unknown(), "dense")
    assert summary.left_bytes["parameters of Unknown, which no backend takes"] == 5 * 7 * 4
    assert list(summary.skipped) == ["parts.0", "parts.1", "parts.2"]


def test_a_second_call_counts_what_the_first_compressed():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    assert qplug.quantize(model, "dense:include=[012]").coverage == 0.75
    assert qplug.quantize(model, "bnb").coverage == 1


def with_bitsandbytes():
    import bitsandbytes

    return bitsandbytes.nn.Linear4bit(64, 64, quant_storage=torch.bfloat16).to("cpu")


def with_packed_buffer():
    module = nn.Module()
    module.register_buffer("qweight", torch.zeros(8, 64, dtype=torch.int32))
    return module


@pytest.mark.parametrize(
    "make",
    [
        with_bitsandbytes,
        with_packed_buffer,
        lambda: nn.Linear(64, 64).to(torch.float8_e4m3fn),
        lambda: torch.ao.nn.quantized.dynamic.Linear(64, 64),
    ],
)
def test_another_librarys_quantized_layers_are_called_that(make):
    with pytest.warns(UserWarning, match="the model is already quantized, so nothing was changed"):
        qplug.quantize(nn.Sequential(make()), "dense")
    summary = qplug.quantize(nn.Sequential(make(), nn.Linear(64, 64)), "dense")
    assert summary.counts().skipped == {"already quantized by another library": 1}
    assert "already quantized in part" in summary.warnings[0]


def test_a_result_that_is_no_smaller_says_so(monkeypatch):
    class HoldsACopy(PlainInt8):
        qplug_extra_bytes = 1 << 20

    install_backend(monkeypatch, "same", quantize_layer=lambda layer: copy.deepcopy(layer))
    install_backend(monkeypatch, "cached", quantize_layer=lambda layer: HoldsACopy(layer))
    assert qplug.quantize(tiny_models.mlp(), "same").warnings == (NO_SMALLER,)
    report = qplug.compare(tiny_models.mlp(), torch.randn(4, 64), "same,cached,bnb", repeats=1)
    assert [row.warnings.count(NO_SMALLER) for row in report.results] == [0, 1, 1, 0]


def test_rows_give_their_coverage_and_what_was_left(tmp_path):
    variant = "dense:smooth=false:include=*attn*"
    report = qplug.compare(mixtral(), torch.randint(50, (1, 4)), [variant], repeats=1)
    write_reports(report, tmp_path)
    baseline, dense = read_report(tmp_path).results
    summary = qplug.quantize(mixtral(), variant)
    assert (baseline.metrics["coverage"].value, dense.metrics["coverage"].value) == (0, summary.coverage)
    assert dense.left_bytes == summary.left_bytes
    assert (baseline.warnings.count(LOW_COVERAGE), dense.warnings.count(LOW_COVERAGE)) == (0, 1)
    assert "not matched by include" in render(report, wide=True)
    for form in ("md", "csv", "html"):
        assert "not matched by include" in (tmp_path / f"report.{form}").read_text()
