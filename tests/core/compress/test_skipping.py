"""Which layers `quantize` takes, and the reason that it gives for each of the others."""

import copy
import pickle

import pytest
import torch
from accelerate import cpu_offload
from torch import nn

import qplug
from qplug.variants.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:no layer was quantized")


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_in = nn.Conv2d(4, 8, 3)
        self.time_embedding = nn.Linear(8, 8)
        self.middle = nn.Conv2d(8, 8, 3)
        self.narrow = nn.Linear(8, 32)
        self.wide = nn.Linear(32, 8)
        self.conv_out = nn.Conv2d(8, 4, 3)
        self.head = nn.Linear(8, 8)

    def get_output_embeddings(self):
        return self.head


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "middle narrow wide"),
        (":protect=false", "conv_in time_embedding middle narrow wide conv_out head"),
        (":layers=linear", "narrow wide"),
        (":layers=conv", "middle"),
        (":min_k=32", "wide"),
        (":min_k=33", ""),
        (":include=w*+mid*", "middle wide"),
        (":include=*i*:exclude=middle+narrow", "wide"),
    ],
)
def test_filters(options, expected):
    model = Denoiser()
    summary = qplug.quantize(model, "dense" + options)
    assert summary.quantized == expected.split()
    assert summary.skipped.keys() == dict(model.named_children()).keys() - set(summary.quantized)
    changed = [name for name, child in model.named_children() if type(child) not in (nn.Linear, nn.Conv2d)]
    assert changed == summary.quantized


def test_the_summary_counts_reasons_and_warns_of_a_misspelled_glob():
    model = Denoiser()
    summary = qplug.quantize(model, "bnb:min_k=16:exclude=haed")
    assert str(summary).splitlines() == [
        "quantized 1 of 7 layers",
        "skipped 2: protected first or last layer",
        "skipped 1: protected time embedding",
        "skipped 1: fewer than 16 input channels",
        "skipped 1: fewer than 16 input features",
        "skipped 1: protected output head",
        "coverage: 13.7% of the parameters' bytes",
        "left 2.30 kB: protected first or last layer",
        "left 2.30 kB: fewer than 16 input channels",
        "left 1.02 kB: fewer than 16 input features",
        "left 304 B: biases, norms and other vectors",
        "left 256 B: protected time embedding",
        "left 256 B: protected output head",
        "warning: the glob 'haed' matches no layer",
        "warning: coverage is low: most of the model's bytes were left as they were",
    ]
    assert summary.implementation == "bitsandbytes"
    assert pickle.loads(pickle.dumps(summary)) == summary


class Scaled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def with_(layer, change):
    change(layer)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Scaled(8, 8), "own forward"),
        (lambda: with_(nn.Linear(8, 8), lambda layer: setattr(layer, "forward", abs)), "own forward"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "computed"),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), "computed"),
        (
            lambda: with_(nn.Linear(8, 8), lambda layer: layer.register_buffer("mask", torch.ones(8))),
            "more than",
        ),
        (
            lambda: with_(
                nn.Linear(8, 8), lambda layer: layer.register_state_dict_post_hook(lambda *_: None)
            ),
            "hooks",
        ),
        (lambda: cpu_offload(nn.Linear(8, 8), "cpu"), "quantize first"),
        (lambda: nn.Linear(8, 8, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(8), "not a plain float tensor"),
        (lambda: nn.Linear(8, 8, dtype=torch.complex64), "not a plain float tensor"),
        (lambda: nn.MultiheadAttention(8, 2), "never calls the layer"),
    ],
)
def test_a_layer_that_cannot_be_replaced_safely_is_skipped_with_the_reason(make, reason):
    model = nn.Sequential(make(), nn.Linear(8, 8))
    summary = qplug.quantize(model, "dense")
    assert summary.quantized == ["1"]
    assert [reason in text for text in summary.skipped.values()] == [True]


def test_a_bare_layer_is_skipped_with_the_fix():
    with pytest.warns(UserWarning, match=r"wrap it in nn\.Sequential"):
        assert qplug.quantize(nn.Linear(8, 8), "dense").quantized == []


def test_weights_tied_through_a_view_stay_tied():
    encoder, decoder = nn.Linear(8, 4), nn.Linear(4, 8)
    decoder.weight = nn.Parameter(encoder.weight.T)
    assert qplug.quantize(nn.Sequential(encoder, decoder), "dense").counts().skipped == {"tied weights": 2}


def test_a_conv1d_whose_parent_reads_the_transposed_weight_is_skipped():
    from transformers.pytorch_utils import Conv1D

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = Conv1D(8, 8), Conv1D(8, 8)
            nn.init.ones_(self.called.weight)

        def forward(self, input):
            return self.called(input @ self.read.weight)

    assert qplug.quantize(Parent(), "dense").quantized == ["called"]


def test_quantizing_twice_warns_and_changes_nothing():
    model = Denoiser()
    qplug.quantize(model, "dense")
    layers = list(model.children())
    with pytest.warns(UserWarning, match="already quantized"):
        summary = qplug.quantize(model, "dense")
    assert (summary.quantized, list(model.children())) == ([], layers)


@pytest.mark.parametrize("hold", [lambda layer: [layer], lambda layer: {"a": (layer.forward,)}])
def test_a_layer_that_is_also_held_where_torch_does_not_look_is_skipped(hold):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model.steps = hold(model[1])
    summary = qplug.quantize(model, "dense")
    assert summary.quantized == ["0"]
    assert "plain attribute" in summary.skipped["1"]


@pytest.mark.parametrize("globs", ["*.0", "1.0+1.1", "2", "1.1+misspelled"])
def test_a_recipe_line_spares_what_exclude_does(globs):
    import peft

    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)))
    model.append(model[0][1])
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["1.0"]), model)
    excluded = qplug.quantize(copy.deepcopy(model), f"dense:exclude={globs}")
    spared = qplug.quantize(model, Recipe({"*": "dense", globs: "baseline"}))
    assert 0 < len(spared.quantized) < 4
    assert (spared.quantized, spared.warnings) == (excluded.quantized, excluded.warnings)
