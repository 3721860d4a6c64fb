"""A format is a value, and gets a whole backend from `WeightOnlyBackend`."""

import dataclasses

import pytest
import torch
from fake_backends import install_plugin
from torch import nn

import qplug
from qplug import E2M1, KNOWN_FORMATS
from qplug.testing import check_backend
from qplug_weight_only import WeightOnlyBackend
from qplug_weight_only.formats import int4
from qplug_weight_only.layer import WeightOnlyLinear
from qplug_weight_only.trainable import TrainableCodes

EIGHT_LEVELS = qplug.WeightFormat((-1.0, -0.6, -0.33, -0.1, 0.1, 0.33, 0.6, 1.0), group=64)
# Each with the relative error that it may have on normal weights.
FORMATS = {
    "table": (EIGHT_LEVELS, 0.2),
    "zero points": (qplug.WeightFormat(range(16), 32, zero_point=True), 0.085),
    "8 bits with zero points": (qplug.WeightFormat(range(-128, 128), None, "fp32", zero_point=True), 0.008),
    "e4m3 scales": (qplug.WeightFormat(E2M1, 16, "e4m3"), 0.1),
    "powers of two": (qplug.WeightFormat(E2M1, 32, "power_of_two"), 0.12),
    "6-bit scales": (qplug.WeightFormat(range(-4, 4), 16, "int6"), 0.17),
    "8-bit scales": (qplug.WeightFormat(range(-32, 32), 16, "int8"), 0.021),
    "4-bit scales and minimums": (KNOWN_FORMATS["Q2_K"], 0.28),
    "6-bit scales and minimums": (KNOWN_FORMATS["Q4_K"], 0.073),
    "float minimums": (KNOWN_FORMATS["Q5_1"], 0.037),
    "a divisor": (qplug.WeightFormat(E2M1, 16, "e4m3_divided"), 0.1),
    "bf16 scales": (qplug.WeightFormat(range(-8, 8), 16, "bf16"), 0.08),
}
formats = pytest.mark.parametrize(("format", "allowed"), FORMATS.values(), ids=FORMATS)


def correlated(*shape):
    return torch.randn(*shape) @ (
        torch.randn(shape[-1], shape[-1]) * torch.logspace(0, -1.5, shape[-1])[:, None]
    )


def test_a_new_format_needs_no_other_code(monkeypatch, tmp_path):
    install_plugin(monkeypatch, "qplug.backends", "table8", WeightOnlyBackend("8 levels", EIGHT_LEVELS))
    check_backend("table8")

    inputs, errors = correlated(1024, 256), {}
    for method in ("nearest", "gptq"):
        torch.manual_seed(1)
        expected = (model := nn.Sequential(nn.Linear(256, 48)))(inputs)
        qplug.quantize(model, f"table8:method={method}:protect=false", [inputs])
        errors[method] = (model(inputs) - expected).norm()
    assert errors["gptq"] < 0.7 * errors["nearest"]
    assert model[0].qplug_implementation == "reference (torch's kernel cannot hold this format's levels)"
    assert 8 * model[0].codes.nbytes == 3 * 256 * 48
    qplug.save(model, tmp_path)
    assert torch.equal(qplug.load(tmp_path, nn.Sequential(nn.Linear(256, 48)))(inputs), model(inputs))


@formats
def test_codes_go_into_a_layer_and_come_back_as_they_were(format, allowed):
    layer = nn.Linear(600, 21)
    layer.weight.data.normal_()[4] = 0
    codes = qplug.round_weight(layer.weight, format)
    assert (codes.dequantize() - layer.weight).norm() < allowed * layer.weight.norm()
    assert torch.equal(
        format.levels_at(codes.indices()),
        codes.values + (format.zero_point and codes.for_each_feature(codes.zero_points)),
    )
    built = WeightOnlyLinear.from_codes(layer, codes)
    built.packed.check()
    for name, value in vars(built.export_codes()).items():
        assert (
            torch.equal(value, getattr(codes, name))
            if torch.is_tensor(value)
            else value == getattr(codes, name)
        )


@formats
def test_an_untrained_form_stores_what_the_layer_did(format, allowed):
    layer = nn.Linear(100, 20)
    built = WeightOnlyLinear.from_codes(layer, qplug.round_weight(layer.weight, format))
    form = TrainableCodes(built.export_codes())
    assert torch.equal(form(), built.dequantize())
    form().square().sum().backward()
    assert form.codes.grad.any()
    assert all(torch.equal(tensor, built.get_buffer(name)) for name, tensor in form.tensors().items())


@formats
def test_stacked_experts_are_rounded_as_well_as_each_alone(format, allowed):
    weights, inputs = torch.randn(3, 24, 160), torch.stack([correlated(512, 160) for _ in range(3)])
    hessians = inputs.mT @ inputs
    hessians[1] = 0
    stacked = qplug.round_weight(weights, format, qplug.Statistics(hessian=hessians))
    for index, (weight, hessian) in enumerate(zip(weights, hessians, strict=True)):
        alone = qplug.round_weight(weight, format, qplug.Statistics(hessian=hessian))
        own = stacked.map_rows(lambda tensor, index=index: tensor[index])
        assert torch.equal(own.scales, alone.scales)
        # A batched product rounds otherwise, which may tip a few levels.
        errors = [(inputs[index] @ (each.dequantize() - weight).T).norm().item() for each in (own, alone)]
        assert errors[0] == pytest.approx(errors[1], rel=0.03)


def test_the_group_of_int4_is_the_largest_that_divides():
    def group(features, **options):
        chosen = int4.qplug_describe_backend().options(**options)
        return int4.qplug_quantize_layer(nn.Linear(features, 4), chosen, None).format.group

    assert [group(features) for features in (4096, 576, 96, 100)] == [128, 64, 32, 32]
    assert group(4096, group=64) == 64


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {"codes": tensors["codes"][:, :-1]},
        lambda tensors: {"codes": torch.full_like(tensors["codes"], 255)},
        lambda tensors: {"scales": tensors["scales"].float()},
        lambda tensors: {"scales": tensors["scales"][:, :1]},
        lambda tensors: {"scales": tensors["scales"] / 0},
        lambda tensors: {"more_scales": tensors["scales"]},
    ],
)
def test_tensors_that_do_not_fit_are_refused(change):
    layer = nn.Linear(192, 20)
    packed = WeightOnlyLinear.from_codes(
        layer, qplug.round_weight(layer.weight, qplug.WeightFormat(range(-7, 8), 64))
    ).packed
    with pytest.raises(ValueError, match=r"codes|scales"):
        dataclasses.replace(packed, tensors=packed.tensors | change(packed.tensors)).check()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((1, 0),), "rising order"),
        ((range(300),), "2 to 256"),
        ((range(4), 0), "1 or more"),
        ((range(4), 32, "fp64"), "one of fp16"),
        ((range(4), 48, "int6"), "divides 256"),
        ((E2M1, 32, "fp16", True), "range of integers"),
    ],
)
def test_an_impossible_format_is_refused(arguments, message):
    with pytest.raises(qplug.UsageError, match=message):
        qplug.WeightFormat(*arguments)


def test_the_e4m3_levels_are_those_of_torch():
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    assert list(qplug.E4M3) == numbers[numbers.isfinite()].unique().tolist()
