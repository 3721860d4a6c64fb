"""What any backend is told when the calibration data is padded, or scarce."""

import copy

import pytest
import torch
import transformers
from fake_backends import install_backend
from pretrained_folders import tiny_transformer
from torch import nn
from torch.nn import functional

import qplug


@pytest.fixture
def told(monkeypatch):
    """Gives the statistics that a stranger's backend gets for each layer."""
    seen = {}
    install_backend(
        monkeypatch,
        "listener",
        describe_backend=lambda: qplug.Backend(statistics=("amax", "hessian")),
        quantize_layer=lambda layer, name, statistics: (
            seen.update({name: statistics}) or copy.deepcopy(layer)
        ),
    )

    def run(model, batches):
        seen.clear()
        qplug.quantize(copy.deepcopy(model), "listener:protect=false", batches)
        return dict(seen)

    return run


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name in got:
        for field in ("amax", "mean", "hessian"):
            ours, theirs = getattr(got[name], field), getattr(expected[name], field)
            # Equal tokens may differ in their last bits, and then count as different samples.
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3 * theirs.abs().max().item())


def opt():
    """Its feed-forward layers get the batch and the positions as one dimension."""
    sizes = {"hidden_size": 16, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.OPTModel(transformers.OPTConfig(vocab_size=99, **sizes)).eval()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "t5"])
def test_padding_changes_nothing(told, kind):
    model = opt() if kind == "opt" else tiny_transformer(kind)
    prefixes = ["", "decoder_"] if kind == "t5" else [""]
    texts = [{prefix: torch.randperm(98)[:48].view(4, 12) + 1 for prefix in prefixes} for _ in range(2)]

    def batches(*paddings):
        for text, padding in zip(texts, paddings, strict=True):
            padded = {prefix: functional.pad(ids, (0, padding + len(prefix))) for prefix, ids in text.items()}
            ids = {f"{prefix}input_ids": each for prefix, each in padded.items()}
            yield ids | {f"{prefix}attention_mask": each != 0 for prefix, each in padded.items()}

    assert_same(told(model, list(batches(20, 5))), told(model, list(batches(0, 0))))


@pytest.mark.parametrize("padding", [(0, 0), (3, 0), (0, 3)])
def test_the_first_position_is_the_first_that_is_not_padding(told, padding):
    model, tokens = tiny_transformer("llama"), torch.randperm(98)[:48].view(4, 12) + 1
    padded = functional.pad(tokens, padding)
    first = told(model, [{"input_ids": padded, "attention_mask": padded != 0}])[
        "model.layers.0.self_attn.v_proj"
    ].first
    expected = model.model.layers[0].input_layernorm(model.model.embed_tokens(tokens[:, 0])).mean(0)
    torch.testing.assert_close(first, expected)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("repeated", [False, True])
def test_torchs_padding_mask_by_position_in_a_square_batch(told, batch_first, repeated):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first), 2).eval()
    if repeated:
        model.layers[1] = model.layers[0]
    data, padding = torch.randn(9, 9, 8), torch.arange(9).expand(9, 9) >= 5
    layout = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    assert_same(told(model, [(layout(data), None, padding)]), told(model, [layout(data[:, :5])]))


def test_ample_statistics_come_as_they_are(told):
    x = torch.randn(256, 32)
    statistics = told(nn.Sequential(nn.Linear(32, 4)), [x, x])["0"]
    assert statistics.samples == 256
    assert torch.equal(statistics.amax, x.abs().amax(0))
    torch.testing.assert_close(statistics.hessian, 2 * x.T @ x / len(x))


@pytest.mark.parametrize(("rows", "copies"), [(1, 1), (15, 1), (3, 200)])
def test_too_few_different_rows_give_no_statistics_and_a_warning(told, rows, copies):
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(rows, 32).repeat(copies, 1)
    assert told(model, [x]) == {"0": None}
    assert (
        "fewer than 16 different inputs to 1 of the layers" in qplug.quantize(model, "dense", x).warnings[0]
    )


def error_over_uncalibrated(variant, draw, rows):
    layer, held_out = nn.Linear(128, 128, bias=False), draw(512)

    def error(calibration):
        model = nn.Sequential(copy.deepcopy(layer))
        qplug.quantize(model, variant, calibration)
        return (model(held_out) - layer(held_out)).norm().item()

    return error(draw(rows)) / error(None)


@pytest.mark.parametrize("variant", ["dense", "sparse", "spqr", "int4", "bsr:block=16:sparsity=0.3"])
@pytest.mark.parametrize("rows", [20, 64])
@pytest.mark.parametrize("shape", [lambda x: x, lambda x: (x - 1.3).relu()], ids=["normal", "seldom active"])
def test_scarce_data_with_nothing_to_teach_does_no_harm(variant, rows, shape):
    assert error_over_uncalibrated(variant, lambda count: shape(torch.randn(count, 128)), rows) < 1.1


@pytest.mark.parametrize("variant", ["dense", "sparse", "spqr"])
@pytest.mark.parametrize("loud", [2, 16])
def test_scarce_data_still_shows_the_outliers(variant, loud):
    loudness = torch.ones(128).index_fill(0, torch.randperm(128)[:loud], 30)
    assert error_over_uncalibrated(variant, lambda count: torch.randn(count, 128) * loudness, 32) < 0.8
