import os
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_packed import random_weight

import qplug
from qplug_kernels.weight_only import cpu
from qplug_weight_only.packed import PackedWeight

pytestmark = pytest.mark.skipif(cpu.obstacle() is not None, reason="needs torch's 4-bit kernel")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(1, 200),
    st.integers(1, 300) | st.sampled_from([64, 256]),
    st.sampled_from([(), (1,), (2, 3), (65,), (2, 130)]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.booleans(),
    st.booleans(),
)
def test_any_shape_is_right_to_bf16s_rounding(outputs, features, rows, dtype, has_bias, has_bf16):
    torch.manual_seed(outputs)
    weight = random_weight(outputs, features, device="cpu")
    bias = torch.randn(outputs) if has_bias else None
    with mock.patch.multiple(cpu, _has_bf16_products=lambda: has_bf16, _PART_WEIGHTS=2**13):
        runner = weight.cpu_runner(bias)
    input, matrix = torch.randn(*rows, features).to(dtype), weight.dequantize()
    output, expected = runner(input), torch.nn.functional.linear(input.float(), matrix, bias)
    assert (output.shape, output.dtype) == (expected.shape, dtype) and output.is_contiguous()
    # Inputs, scales, decoded weights and sums are rounded, and then the sum with the bias.
    allowed = 2**-8 * (4 * input.float().abs() @ matrix.abs().T + expected.abs()) + 2**-24
    assert ((output - expected).abs() <= allowed).all()
    assert torch.equal(runner.restore(), weight.tensors["codes"])


@pytest.mark.parametrize("has_bf16", [False, True])
@pytest.mark.parametrize(
    "format",
    [
        *(qplug.KNOWN_FORMATS[name] for name in ("Q4_1", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "IQ4_XS", "MXFP4")),
        qplug.WeightFormat(range(-2, 2), 256),
        qplug.WeightFormat(range(-4, 4), None, "fp32", zero_point=True),
        qplug.WeightFormat(range(-32, 32), 96, "bf16"),
        qplug.WeightFormat(range(-128, 128), 128, zero_point=True),
        qplug.WeightFormat(range(3, 9), 64),
    ],
)
def test_other_formats_are_right_to_bf16s_rounding(format, has_bf16):
    torch.manual_seed(0)
    for features in (512, 300):
        weight = PackedWeight.of(qplug.round_weight(torch.randn(70, features), format))
        with mock.patch.multiple(cpu, _has_bf16_products=lambda: has_bf16, _PART_WEIGHTS=2**13):
            runner = weight.cpu_runner(None)
        for input in (torch.randn(3, features), torch.randn(260, features)):
            expected = input @ weight.dequantize().T
            allowed = 1e-6 if len(input) > 3 and not has_bf16 else 2**-7
            assert (runner(input) - expected).norm() < allowed * expected.norm()
        assert torch.equal(runner.restore(), weight.tensors["codes"])
        codes = weakref.ref(weight.tensors["codes"])
        del weight
        assert codes() is None


def implementation(variant="int4"):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    qplug.quantize(model, f"{variant}:protect=false")
    return model[0].qplug_implementation


def test_the_kernel_that_runs_is_named(monkeypatch):
    assert [implementation(f"int4:kernel={kernel}") for kernel in ("auto", "cpu", "reference")] == [
        "cpu",
        "cpu",
        "reference",
    ]
    assert [implementation(variant) for variant in ("int2", "iq4_nl", "nvfp4", "fp8-weights")] == [
        "cpu",
        "cpu",
        "reference (torch's kernel needs groups of 32)",
        "reference (torch's kernel cannot hold this format's levels)",
    ]
    monkeypatch.setattr(cpu, "_checked_layout", cpu._checked_layout.__wrapped__)
    monkeypatch.setattr(torch, "_weight_int4pack_mm_for_cpu", lambda *_: torch.zeros(5, 128).bfloat16())
    assert implementation() == "reference (aten::_weight_int4pack_mm_for_cpu failed its check)"
    monkeypatch.setattr(cpu, "_OPERATORS", ("aten::_renamed",))
    assert implementation() == "reference (this torch lacks aten::_renamed)"


@pytest.mark.extended
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="plays smaller x86 processors"
)
@pytest.mark.parametrize(("capability", "halves"), [("avx2", "True"), ("default", "False")])
def test_the_layouts_of_other_processors_are_known(capability, halves):
    script = "from qplug_kernels.weight_only import cpu; print(cpu._checked_layout().halves)"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == halves
    )
