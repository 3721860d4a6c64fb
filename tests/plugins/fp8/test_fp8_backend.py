import pytest
import torch
from torch import nn

import qplug
from qplug_fp8.layer import Fp8Linear


def test_linear_layers_are_quantized_and_convolutions_skipped():
    model, input = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Linear(100, 7)), torch.randn(3, 2, 5, 100)
    expected = model(input)
    summary = qplug.quantize(model, "fp8:protect=false")
    assert (summary.skipped, summary.implementation) == ({"0": "linear layers only"}, "reference")
    assert 0.01 < (model(input) - expected).norm() / expected.norm() < 0.06


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.pop("scale"),
        lambda state: state.update(values=state["values"][:7]),
        lambda state: state["values"].fill_(0xFF),
        lambda state: state["scale"].fill_(torch.inf),
    ],
)
def test_saved_tensors_that_do_not_fit_are_refused(change):
    state = Fp8Linear.from_float(nn.Linear(100, 7)).state_dict()
    skeleton = nn.Linear(100, 7, device="meta")
    assert torch.equal(Fp8Linear.from_saved(skeleton, state).values, state["values"])
    change(state)
    with pytest.raises(ValueError, match=r"expected the tensors|must be finite"):
        Fp8Linear.from_saved(skeleton, state)
