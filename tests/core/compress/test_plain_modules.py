"""A backend may return any module, which `quantize` then makes pass for the layer that it replaces."""

import pickle

import tiny_models
import torch
from fake_backends import PlainInt8, install_backend, linear_only
from tiny_models import relative_error
from torch import nn

import qplug


class ByteWeight(PlainInt8):
    def __init__(self, layer):
        super().__init__(layer)
        self.register_buffer("weight", self.codes.view(torch.uint8).clone())


@torch.no_grad()
def test_a_plain_module_with_an_integer_weight_is_kept_from_t5s_cast(monkeypatch):
    install_backend(monkeypatch, "bytes", quantize_layer=linear_only(ByteWeight))
    model, tokens = tiny_models.t5(), torch.randint(50, (2, 9))
    reference = model(tokens, decoder_input_ids=tokens).logits
    summary = qplug.quantize(model, "bytes")
    assert {name.rpartition(".")[2] for name in summary.skipped} == {"wo", "lm_head"}
    assert relative_error(model(tokens, decoder_input_ids=tokens).logits, reference) < 0.05


def test_a_plain_module_is_adopted_as_a_linear_layer(monkeypatch):
    install_backend(monkeypatch, "plain", quantize_layer=linear_only(PlainInt8))
    model = tiny_models.mlp()
    original = model[0]
    qplug.quantize(model, "plain")
    layer = pickle.loads(pickle.dumps(model))[0]
    assert isinstance(layer, PlainInt8)
    assert isinstance(layer, nn.Linear)
    assert (repr(layer), list(layer.state_dict())) == ("PlainInt8()", ["codes", "scale_bits", "offset"])
    torch.testing.assert_close((layer.weight + 0, layer.bias), (layer.decoded(), original.bias))
    assert layer.half().weight.dtype == torch.float16


def test_a_plain_module_that_cuts_the_graph_gets_its_gradient(monkeypatch):
    class Opaque(PlainInt8):
        forward = torch.no_grad()(PlainInt8.forward)

    install_backend(monkeypatch, "opaque", quantize_layer=linear_only(Opaque))
    model, input = nn.Sequential(nn.Linear(8, 4)), torch.randn(3, 8, requires_grad=True)
    qplug.quantize(model, "opaque")
    model(input).mul_(2).sum().backward()
    torch.testing.assert_close(input.grad, 2 * model[0].decoded().sum(0).expand(3, 8))


@torch.no_grad()
def test_a_plain_module_still_compiles_whole(monkeypatch):
    install_backend(monkeypatch, "plain", quantize_layer=linear_only(PlainInt8))
    model, input = tiny_models.mlp(), torch.randn(3, 64)
    qplug.quantize(model, "plain")
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(input), model(input))
