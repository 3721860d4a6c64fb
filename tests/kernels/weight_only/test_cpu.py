import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_packed import random_weight

import qplug
from qplug_kernels.weight_only import cpu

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
        runner = cpu.CpuRunner(weight.tiles(), bias)
    input, matrix = torch.randn(*rows, features).to(dtype), weight.dequantize()
    output, expected = runner(input), torch.nn.functional.linear(input.float(), matrix, bias)
    assert (output.shape, output.dtype) == (expected.shape, dtype) and output.is_contiguous()
    # Inputs, scales, decoded weights and sums are rounded, and then the sum with the bias.
    allowed = 2**-8 * (4 * input.float().abs() @ matrix.abs().T + expected.abs()) + 2**-24
    assert ((output - expected).abs() <= allowed).all()
    assert torch.equal(runner.restore(), weight.tensors["codes"])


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
