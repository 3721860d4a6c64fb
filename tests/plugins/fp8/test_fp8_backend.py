import pytest
import torch
from torch import nn

import qplug
from qplug_fp8.layer import BlockFp8Linear, Fp8Linear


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


@pytest.mark.parametrize("variant", ["fp8", "fp8:block=128"])
def test_a_layer_is_rebuilt_from_its_codes_and_from_a_save(tmp_path, variant):
    model, input = nn.Sequential(nn.Linear(300, 130)), torch.randn(5, 300)
    expected = model(input)
    qplug.quantize(model, variant)
    assert 0.01 < (model(input) - expected).norm() / expected.norm() < 0.06
    layer, codes = model[0], model[0].export_codes()
    assert torch.equal(codes.dequantize(), layer.dequantize())
    assert torch.equal(type(layer).from_codes(nn.Linear(300, 130), codes).dequantize(), layer.dequantize())
    qplug.save(model, tmp_path)
    assert torch.equal(qplug.load(tmp_path, model=nn.Sequential(nn.Linear(300, 130)))(input), model(input))


def test_blocks_that_were_joined_off_their_edges_keep_their_scales():
    half = BlockFp8Linear.from_float(nn.Linear(256, 200)).export_codes()
    values, scales = torch.cat([half.values, half.values]), torch.cat([half.scales, 2 * half.scales])
    codes = qplug.Codes(values, scales, bits=8, group=128)
    layer = BlockFp8Linear.from_codes(nn.Linear(256, 400), codes)
    loaded = BlockFp8Linear.from_saved(nn.Linear(256, 400, device="meta"), layer.state_dict())
    assert torch.equal(loaded.dequantize(), codes.dequantize())
