import copy

import pytest
import torch
from fragile_model import build
from language_models import language_model
from torch import nn

import qplug
from qplug.records import Calibration, Context, Workload
from qplug.tune.estimates import sampled_estimates
from qplug.tune.menu import Menu
from qplug.tune.targets import WIDTHS, CheckpointTarget, saved_bytes

CPU = Context(torch.device("cpu"), torch.float32, calibrated=True)


def menu_of(model, variants):
    menu = Menu(model, CheckpointTarget(Workload(model), None), CPU, by_bits=False)
    for variant in variants:
        menu.offer(variant)
    return menu


def estimated(model, variant, batches, metric):
    menu, data = menu_of(model.requires_grad_(False), [variant]), Calibration(batches, "noise")
    return sampled_estimates(menu, Workload(model), data, metric, lambda text: lambda done, total: None)[
        variant
    ]


class NoBackward(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return torch.special.zeta(self.inner(x).abs() + 2, 1.0)


@pytest.mark.parametrize("wrap", [lambda model: model, NoBackward])
def test_the_estimates_add_up_to_the_error_that_rounding_makes(wrap):
    model = wrap(build()[0])
    with torch.no_grad():
        # Its one huge column leaves a layer's other weights no level but zero, which is no small error.
        model.get_submodule(next(n for n, _ in model.named_modules() if n.endswith("1.down"))).weight[
            :, 0
        ] = 0
    batches, variant = [torch.randn(256, 64) for _ in range(2)], "int5:method=nearest"
    effects = estimated(model, variant, batches, "rel_error")
    rounded = copy.deepcopy(model)
    qplug.quantize(rounded, variant)
    error = (rounded(batches[0]) - model(batches[0])).square().sum() / model(batches[0]).square().sum()
    assert len(effects) == 8
    assert 1 / 1.5 < sum(effects.values()) / error < 1.5


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "layers", "method"),
    [
        ("llama3 scaling", "*embed_tokens", "nearest"),
        ("Llama", "*embed_tokens", "nearest"),
        ("gemma3", "*embed_tokens", "nearest"),
        # No router follows these, whose changed picks would add to the error.
        ("mixtral", "*.1.mlp.experts.*", "nearest"),
        ("Llama", "*.mlp.*", "gptq"),
    ],
)
def test_the_estimates_give_a_language_model_s_kl(family, layers, method):
    model, variant = language_model(family), f"int6:method={method}:embeddings=same:include={layers}"
    batches = [{"input_ids": torch.randint(1, 96, (8, 64)), "use_cache": False} for _ in range(2)]
    effects = estimated(model, variant, batches, "kl")
    rounded = copy.deepcopy(model)
    assert set(qplug.quantize(rounded, variant, batches).quantized) == effects.keys()
    ours, theirs = (each(**batches[0]).logits.log_softmax(-1) for each in (rounded, model))
    assert 1 / 1.6 < sum(effects.values()) / (theirs.exp() * (theirs - ours)).sum(-1).mean() < 1.6


@pytest.mark.extended
def test_a_few_rows_tell_a_layer_s_bytes_exactly():
    model = nn.Sequential(nn.Linear(256, 333), nn.Linear(333, 40, bias=False))
    variants = (*WIDTHS, "nvfp4", "dense:smooth=false", "fp8")
    menu = menu_of(model, variants)
    for variant in variants:
        qplug.quantize(whole := copy.deepcopy(model), variant)
        counted = [menu.choices[name][variant].packed.bytes for name in "01"]
        assert counted == list(map(saved_bytes, whole)), variant
