"""Every built-in format works wherever int4 does, and each can be found by its format."""

import itertools
from dataclasses import replace

import pytest
import torch
from expert_models import TOKENS, logits, todays_model
from torch import nn

import qplug
from qplug import KNOWN_FORMATS, WeightFormat
from qplug.variants.options import build_options
from qplug.variants.resolve import resolve_variant
from qplug.variants.syntax import parse_variant
from qplug_weight_only.formats import BACKENDS, held_by_variant, variant_of
from qplug_weight_only.layer import WeightOnlyLinear
from qplug_weight_only.packed import PackedWeight
from qplug_weight_only.trainable import TrainableCodes

VARIANTS = [*BACKENDS, "int3:zero_point=true", "int5:minimums=true:group=32", "int4:group=row:scales=bf16"]


def two_widths():
    return nn.Sequential(nn.Linear(256, 96), nn.Linear(96, 8))


@pytest.mark.parametrize(
    ("variant", "taken"),
    [
        *((name, "IQ4_NL") for name in ("iq4_xs", "q2_k", "q3_k", "q4_k")),
        ("q5_k", "Q5_0"),
        ("q6_k", "Q8_0"),
    ],
)
def test_a_width_that_blocks_do_not_divide_takes_another_type(variant, taken, tmp_path):
    summary = qplug.quantize(model := two_widths(), f"{variant}:protect=false")
    assert [layer.format for layer in model] == [KNOWN_FORMATS[variant.upper()], KNOWN_FORMATS[taken]]
    assert f"note: 1 of the layers took {taken}, for a width that 256 does not divide" in str(summary)
    qplug.save(model, tmp_path)
    inputs = torch.randn(3, 256)
    assert torch.equal(qplug.load(tmp_path, two_widths())(inputs), model(inputs))


@pytest.mark.parametrize("format", [*KNOWN_FORMATS.values(), WeightFormat(range(-4, 4), 64, zero_point=True)])
def test_a_format_knows_the_bits_that_a_layer_stores(format):
    tensors = PackedWeight.of(qplug.round_weight(torch.randn(16, 512), format)).tensors
    assert 8 * sum(each.nbytes for each in tensors.values()) == 16 * 512 * format.bits_per_weight(512)


def test_a_smaller_group_is_in_the_report():
    report = qplug.compare(two_widths(), torch.randn(4, 256), "int3:protect=false", repeats=1)
    assert (
        "1 of the layers took groups of 32, for a width that 128 does not divide" in report.results[1].notes
    )


def test_each_format_of_other_tools_has_a_variant():
    choices = itertools.product(
        (2, 3, 4, 5, 6, 8), (16, 128, 256, None), ("fp16", "bf16", "fp32"), (False, True)
    )
    integers = [WeightFormat(range(-(2 ** (bits - 1)), 2 ** (bits - 1)), *rest) for bits, *rest in choices]
    floats = [replace(KNOWN_FORMATS["NVFP4"], scales="e4m3_divided"), WeightFormat(qplug.E4M3, 128, "bf16")]
    for format in (*KNOWN_FORMATS.values(), *integers, *floats):
        variant = parse_variant(variant_of(format))
        backend = BACKENDS[variant.backend]
        assert backend.format_for(build_options(backend.options, variant.options), 512) == format
    assert variant_of(KNOWN_FORMATS["Q4_1"]) == "int4:group=32:minimums=true"
    with pytest.raises(qplug.FormatError, match="no backend holds"):
        variant_of(WeightFormat(range(-64, 64), 32))


@pytest.mark.parametrize(("group", "features", "held"), [(128, 576, 64), (512, 1024, 256), (48, 96, 16)])
def test_groups_that_a_variant_would_not_give_are_split(group, features, held):
    codes = qplug.round_weight(torch.randn(4, features), WeightFormat(range(-8, 8), group, zero_point=True))
    variant, split = held_by_variant(codes)
    resolved = resolve_variant(variant)
    assert split.group == held
    assert split.format == BACKENDS["int4"].format_for(resolved.options, features)
    assert torch.equal(PackedWeight.of(split).dequantize(), codes.dequantize())


@pytest.mark.parametrize("variant", ["int4", "int8-weights", "int3:zero_point=true"])
def test_the_scales_of_a_bf16_model_fit_in_bf16_even_after_recovery(variant):
    model = two_widths().bfloat16()
    qplug.quantize(model, f"{variant}:protect=false")
    form = TrainableCodes(before := model[0].export_codes())
    form.growth.data.normal_(std=0.1)
    after = replace(model[0].packed, tensors=form.tensors()).to_codes()
    assert not torch.equal(before.scales, after.scales)
    for codes in (before, after):
        assert codes.scales.dtype == torch.float16
        assert torch.equal(codes.scales.bfloat16().half(), codes.scales)


@pytest.mark.parametrize("name", KNOWN_FORMATS)
def test_what_is_trained_is_what_is_stored(name):
    torch.manual_seed(0)
    layer = nn.Linear(512, 20)
    built = WeightOnlyLinear.from_codes(layer, qplug.round_weight(layer.weight, KNOWN_FORMATS[name]))
    form = TrainableCodes(built.export_codes())
    form().square().sum().backward()
    assert all(bool(each.any()) == ("FP4" not in name) for each in form.growth.grad)
    with torch.no_grad():
        form.growth.normal_(std=0.1)
        form.codes.add_(torch.randn_like(form.codes))
        assert torch.equal(replace(built.packed, tensors=form.tensors()).dequantize(), form())


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(each, marks=pytest.mark.extended if each == "q4_k" else pytest.mark.slow)
        for each in VARIANTS
    ],
)
def test_experts_and_tables_are_calibrated_recovered_and_saved(variant, tmp_path):
    def build():
        torch.manual_seed(0)
        return todays_model("Qwen3Moe", hidden_size=256, head_dim=16, num_hidden_layers=1)

    expected = logits(model := build())
    batches = [{"input_ids": TOKENS + shift} for shift in range(0, 64, 8)]
    summary = qplug.quantize(model, f"{variant}:embeddings=true:recover=2", batches)
    resolved = resolve_variant(variant)
    experts = [model.get_submodule(name) for name in summary.quantized if ".experts." in name]
    assert {layer.format for layer in experts} == {
        BACKENDS[resolved.plugin.name].format_for(resolved.options, features) for features in (256, 32)
    }
    assert summary.recovered is not None
    assert (logits(model) - expected).norm() < (0.5 if experts[0].format.bits > 3 else 1) * expected.norm()
    qplug.save(model, tmp_path)
    assert torch.equal(logits(qplug.load(tmp_path, build())), logits(model))
