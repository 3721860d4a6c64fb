import pytest
from expert_models import logits, todays_model
from tiny_models import relative_error
from torch import nn
from torch.nn import functional

import qplug


def quantized(forward, **attributes):
    layer = type("Own", (nn.Linear,), {"forward": forward})(8, 8)
    vars(layer).update(attributes)
    return qplug.quantize(nn.Sequential(layer.eval(), nn.Linear(8, 8)), "dense")


def plain(self, x):
    return functional.linear(x, self.weight, self.bias)


def test_falcons_projections_are_compressed():
    model = todays_model("Falcon")
    expected = logits(model)
    assert len(qplug.quantize(model, "dense").quantized) == 8
    assert relative_error(logits(model), expected) < 0.05


@pytest.mark.parametrize("forward", [plain, lambda self, x: x @ self.weight.t() + self.bias])
def test_another_spelling_of_the_product_is_compressed(forward):
    assert quantized(forward).quantized == ["0", "1"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: plain(self, x).clamp(max=1e4),
        lambda self, x: plain(self, functional.dropout(x, 0.01, self.training)),
        lambda self, x: x @ self.weight.T,
        lambda self, x: plain(self, x) + self.bias,
        lambda self, x: plain(self, x).double(),
        lambda self, x: (plain(self, x), None),
        lambda self, x, residual=None: plain(self, x),
        lambda self, x: plain(self, x).relu() if getattr(self, "rectifies", False) else plain(self, x),
    ],
)
def test_a_forward_that_does_more_is_left(forward):
    assert quantized(forward, rectifies=True).skipped == {"0": "has its own forward"}
