"""The suite must pass every built-in backend, and each of its checks must catch the fault it is there for."""

import copy
import time

import pytest
import torch
from fake_backends import PlainInt8, install_backend, linear_only
from torch import nn

import qplug
from qplug.registry import BACKENDS, plugin_names
from qplug.testing import CHECK_NAMES, ConformanceError, check_backend
from qplug.variants.resolve import resolve_variant
from qplug_weight_only.formats import BACKENDS as WEIGHT_ONLY

BUILT_IN = ["bnb", "bsr", "dense", "float", "fp8", "int4", "sparse", "spqr"]
WITH_OPTIONS = ["bnb:kind=nf4", "bnb:kind=fp4", "bnb:threshold=0", "dense:kernel=reference"]
# These share int4's code, and take minutes together.
MORE_FORMATS = [
    pytest.param(variant, marks=pytest.mark.slow)
    for variant in (*WEIGHT_ONLY, "int4:zero_point=true", "int3:group=row:minimums=true:scales=bf16")
    if variant not in BUILT_IN
]


def test_no_built_in_backend_is_left_out():
    variants = map(resolve_variant, plugin_names(BACKENDS))
    assert [
        it.plugin.name for it in variants if it.plugin.package == "qplug-quant" and not it.exports
    ] == sorted({*BUILT_IN, *WEIGHT_ONLY})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", BUILT_IN + WITH_OPTIONS + MORE_FORMATS)
def test_built_in_backends_pass(variant, device):
    assert check_backend(variant, device=device) == {f"{name} on {device}": "passed" for name in CHECK_NAMES}


@pytest.mark.parametrize("quantize_layer", [lambda layer: copy.deepcopy(layer), linear_only(PlainInt8)])
def test_plain_modules_pass_with_no_other_hook(monkeypatch, quantize_layer):
    install_backend(monkeypatch, "plain", quantize_layer=quantize_layer)
    assert set(check_backend("plain", device="cpu").values()) == {"passed"}


def mutant(forward):
    """A layer whose output is `forward(layer, input)`, where `layer.right` gives the right one."""
    return type("Mutant", (PlainInt8,), {"forward": forward, "right": PlainInt8.forward})


def rescaled(layer, input, scale):
    return (layer.right(input / scale) - layer.right(0 * input)) * scale + layer.right(0 * input)


class HalfScales(PlainInt8):
    def __init__(self, layer):
        super().__init__(layer)
        self.register_buffer("scale", self.scale_bits.view(torch.float32).clone())

    def decoded(self):
        return self.codes * self.scale.float()


class StaleCache(PlainInt8):
    def decoded(self):
        return vars(self).setdefault("cache", super().decoded())


class WrongWeight(PlainInt8):
    weight = property(lambda self: self.codes.float())


class DividesByZero(PlainInt8):
    def decoded(self):
        scale = self.codes.abs().amax(1, keepdim=True)
        return super().decoded() / scale * scale


class PreparesInTheOpen(PlainInt8):
    def decoded(self):
        if "cache" not in vars(self):
            self.cache = torch.zeros(self.codes.shape)
            time.sleep(0.2)
            self.cache = super().decoded()
        return self.cache


FAULTS = {
    "resembles_the_original": mutant(lambda layer, input: layer.right(input.flip(-1))),
    "input_shapes": mutant(lambda layer, input: layer.right(input.reshape(-1, input.shape[-1]))),
    "input_strides": mutant(
        lambda layer, input: layer.right(input.as_strided(input.shape, input.stride(), 0))
    ),
    "layer_sizes": mutant(lambda layer, input: layer.right(input) * (input.shape[-1] % 8 == 0)),
    "dtypes": mutant(lambda layer, input: layer.right(input).float()),
    "autocast": mutant(lambda layer, input: layer.right(input).to(input.dtype)),
    "inference_mode": mutant(lambda layer, input: layer.right(input.mul_(1))),
    "zero_input": mutant(lambda layer, x: rescaled(layer, x, x.abs().amax(-1, keepdim=True) + (len(x) == 1))),
    "zero_weight": DividesByZero,
    "large_activations": mutant(lambda layer, input: layer.right(input * 127 / 127)),
    "small_activations": mutant(lambda layer, input: layer.right(input / 127 * 127)),
    "scales_survive_half": HalfScales,
    "nonfinite_input": mutant(lambda layer, input: layer.right(input.nan_to_num(0, 0, 0))),
    "readable_weight": WrongWeight,
    "copies": mutant(PlainInt8.forward),
    "state_dict": StaleCache,
    "first_call_in_threads": PreparesInTheOpen,
    "torch_export": mutant(lambda layer, input: layer.right(input) * (not torch.compiler.is_exporting())),
    "backward": mutant(lambda layer, input: layer.right(input.detach() + (input - input.detach()) / 2)),
}


@pytest.mark.parametrize(("check", "kind"), FAULTS.items())
def test_each_fault_is_caught_by_its_check(monkeypatch, check, kind):
    install_backend(monkeypatch, "faulty", quantize_layer=linear_only(kind))
    with pytest.raises(
        ConformanceError, match=f"faulty fails 1 of the conformance checks:\n  {check} on cpu"
    ):
        check_backend("faulty", device="cpu", skip=set(CHECK_NAMES) - {check})


def test_a_convolution_that_takes_no_adapter_is_caught(monkeypatch):
    class Copy(nn.Conv2d):
        def __init__(self, layer):
            vars(self).update(vars(copy.deepcopy(layer)))

    skip = qplug.Skip("convolutions only")
    install_backend(
        monkeypatch, "own", quantize_layer=lambda layer: Copy(layer) if layer.weight.ndim == 4 else skip
    )
    with pytest.raises(ConformanceError, match="lora_on_any_layer on cpu"):
        check_backend("own", device="cpu", skip=set(CHECK_NAMES) - {"lora_on_any_layer"})


def test_a_load_hook_that_checks_nothing_is_caught(monkeypatch):
    def load_layer(layer, tensors):
        module = PlainInt8(nn.Linear(1, 1))
        module._buffers.update(tensors)
        return module

    install_backend(monkeypatch, "lax", quantize_layer=linear_only(PlainInt8), load_layer=load_layer)
    with pytest.raises(ConformanceError, match="qplug_load_layer took half of 'codes'"):
        check_backend("lax", device="cpu", skip=set(CHECK_NAMES) - {"damaged_tensors"})


def test_a_backend_that_takes_no_layer_does_not_pass(monkeypatch):
    install_backend(monkeypatch, "idle", quantize_layer=lambda: qplug.Skip("not today"))
    with pytest.raises(ConformanceError, match=r"no layer was compressed.*not today"):
        check_backend("idle", device="cpu")


def test_wrong_calls():
    with pytest.raises(qplug.UsageError, match="did you mean 'backward'"):
        check_backend("dense", skip=["backwards"])
    with pytest.raises(qplug.UsageError, match="exports whole models"):
        check_backend("coreml")
