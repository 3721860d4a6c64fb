import copy
import math

import pytest
import torch
from fake_backends import PlainInt8
from fragile_model import FRAGILE, build
from torch import nn

from qplug import UsageError, output_metrics
from qplug.compress.walk import find_layers
from qplug.measure.metrics import EAGER
from qplug.records import Workload
from qplug.tune.effects import estimate_effects
from qplug.tune.goal import Limit
from qplug.tune.savings import LayerCalls, bytes_saved


def replacements_for(model):
    return {name: PlainInt8(site.module) for name, site in find_layers(model).items()}


@torch.no_grad()
def true_effect(model, name, replacement, batch, metric):
    changed = copy.deepcopy(model)
    find_layers(changed)[name].put(replacement)
    ours, theirs = changed(*batch).double(), model(*batch).double()
    if metric == "kl":
        return float((theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1).mean())
    value = next(each.value for each in output_metrics(ours, theirs) if each.name == metric)
    return Limit(metric, 1).additive(value)


class NoGradients(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @torch.no_grad()
    def forward(self, x):
        return self.inner(x)


class NoBackward(NoGradients):
    def forward(self, x):
        return torch.special.zeta(self.inner(x).abs() + 2, 1.0)


@pytest.mark.parametrize("metric", ["rel_error", "psnr_db", "kl"])
@pytest.mark.parametrize(("wrap", "factor"), [(lambda model: model, 2), (NoGradients, 1.05)])
def test_estimates_agree_with_swapping_each_layer_in(metric, wrap, factor):
    model, batch = build()
    model = wrap(model)
    replacements = replacements_for(model)
    effects = estimate_effects(model, replacements, [batch], metric)
    for name, replacement in replacements.items():
        assert 1 / factor < effects[name] / true_effect(model, name, replacement, batch, metric) < factor
    assert max(effects, key=effects.get).endswith(FRAGILE)


def test_the_passes_do_not_grow_with_the_layers():
    model, batch = build()
    replacements, before = replacements_for(model), model(*batch)
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(None)):
        estimate_effects(model, replacements, [batch] * 100, "rel_error")
    assert len(calls) == 2 * 8
    assert torch.equal(model(*batch), before)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_model_with_no_backward_pass_is_measured_by_swapping():
    inner, batch = build()
    model = NoBackward(inner)
    replacements = replacements_for(model)
    name = f"inner.{FRAGILE}"
    effect = estimate_effects(model, replacements, [batch], "rel_error")[name]
    assert effect == pytest.approx(true_effect(model, name, replacements[name], batch, "rel_error"), rel=0.01)


def test_a_layer_that_is_read_and_never_called_has_an_effect():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    halved = copy.deepcopy(model.self_attn.out_proj).requires_grad_(False)
    halved.weight /= 2
    effects = estimate_effects(model, {"self_attn.out_proj": halved}, [torch.randn(2, 4, 16)], "rel_error")
    assert effects["self_attn.out_proj"] > 1e-4


def test_a_replacement_that_makes_nan_spoils_only_its_own_estimate():
    model, batch = build()
    replacements = replacements_for(model)
    sound = estimate_effects(model, replacements, [batch], "rel_error")
    replacements["blocks.0.up"].offset.fill_(math.nan)
    assert estimate_effects(model, replacements, [batch], "rel_error") == sound | {"blocks.0.up": math.inf}


def test_an_output_of_zeros_is_refused():
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    with pytest.raises(UsageError, match="use --min-psnr"):
        estimate_effects(model, replacements_for(model), [torch.zeros(2, 4)], "rel_error")


def test_bytes_saved():
    model = nn.Sequential(nn.Linear(64, 32))
    assert bytes_saved(model, replacements_for(model)) == {"0": 3 * 64 * 32 - 4 * 32}


def test_each_distinct_shape_is_timed_once_and_counted_for_each_call(monkeypatch):
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, shared, nn.Linear(8, 8), nn.Flatten(0, 1), nn.Linear(8, 8), nn.Linear(8, 4))
    shapes = []

    def clock(calls, device, effort):
        shapes.append(tuple(calls[1]().shape))
        # The float layer and the replacement differ by 1 ms, except for noise alone in the last shape.
        return [[3.0] * 6, [2.0, 4.0] * 3 if len(shapes) == 3 else [2.0] * 6]

    monkeypatch.setattr("qplug.tune.savings.time_eager", clock)
    calls = LayerCalls(Workload(model, (torch.randn(2, 3, 8),)))
    saved = calls.milliseconds_saved(replacements_for(model), EAGER, lambda done, total: None)
    assert shapes == [(2, 3, 8), (6, 8), (6, 4)]
    assert saved == {"0": 2.0, "2": 1.0, "4": 1.0, "5": 0.0}
