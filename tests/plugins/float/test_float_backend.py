import pytest
import torch
from torch import nn

import qplug
from qplug_float.layers import restore


def small_model():
    convolutions = (nn.Conv2d(4, 4, 3, padding=1, groups=groups) for groups in (1, 2, 1))
    return nn.Sequential(*convolutions, nn.Linear(6, 5)).eval()


def test_by_default_the_layers_are_torchs_own_and_the_output_is_equal():
    model, input = small_model(), torch.randn(2, 4, 6, 6)
    expected = model(input)
    summary = qplug.quantize(model, "float")
    assert (summary.quantized, summary.implementation) == (["1", "2"], "torch")
    assert [type(layer) for layer in model] == [nn.Conv2d] * 3 + [nn.Linear]
    assert torch.equal(model(input), expected)


@pytest.mark.parametrize("variant", ["float:channels_last=true", "float:channels_last=true:dtype=bfloat16"])
def test_channels_last_reaches_every_convolution(variant):
    model = small_model()
    qplug.quantize(model, variant)
    for layer in model[:3]:
        assert layer(torch.randn(2, 4, 6, 6)).is_contiguous(memory_format=torch.channels_last)


def test_dtype_halves_the_weights_and_keeps_the_models_interface():
    model, input = small_model(), torch.randn(2, 4, 6, 6)
    expected, float_bytes = model(input), model[3].weight.nbytes
    assert qplug.quantize(model, "float:dtype=bfloat16:protect=false").implementation == "torch bfloat16"
    assert model[3].values.nbytes == float_bytes // 2
    assert model(input).dtype == model[3].weight.dtype == torch.float32
    assert 0 < (model(input) - expected).norm() < 0.01 * expected.norm()


def test_a_table_looks_up_its_rows_without_widening_all_of_them(monkeypatch):
    model, tokens = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32)), torch.tensor([[3, 49]])
    expected = model[0](tokens).bfloat16().float()
    qplug.quantize(model, "float:dtype=bfloat16:embeddings=same")
    monkeypatch.setattr(type(model[0].rows), "dequantize", None)
    assert torch.equal(model[0](tokens), expected)


def test_the_compiler_sees_torchs_own_operators():
    model, input, graphs = small_model(), torch.randn(2, 4, 6, 6), []
    qplug.quantize(model, "float:dtype=bfloat16:channels_last=true")
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        # torch rounds once more in BF16 when it adds the bias for a strided input.
        torch.testing.assert_close(compiled(input), model(input), atol=2**-8, rtol=2**-8)
    assert (graphs[0].code.count("conv2d("), graphs[0].code.count("linear(")) == (3, 1)


def test_weights_that_overflow_the_dtype_are_skipped():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    nn.init.constant_(model[0].weight, 1e6)
    assert qplug.quantize(model, "float:dtype=float16").skipped == {
        "0": "weights beyond the range of float16"
    }


@pytest.mark.parametrize(
    "variant", ["float", "float:channels_last=true", "float:dtype=bfloat16:channels_last=true"]
)
def test_it_saves_and_loads(tmp_path, variant):
    model, input = small_model(), torch.randn(2, 4, 6, 6)
    qplug.quantize(model, variant)
    qplug.save(model, tmp_path / "saved")
    assert torch.equal(qplug.load(tmp_path / "saved", model=small_model())(input), model(input))


@pytest.mark.parametrize("tensors", [{}, {"weight": torch.ones(3, 2)}, {"values": torch.ones(2, 3).int()}])
def test_saved_tensors_that_do_not_fit_are_refused(tensors):
    with pytest.raises(ValueError, match="the tensors"):
        restore(nn.Linear(3, 2, bias=False, device="meta"), tensors, False)
