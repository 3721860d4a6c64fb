import pytest
import torch

from qplug_kernels.fp8.reference import Fp8Weights, ReferenceRunner, pack_weight, quantize_rows
from qplug_kernels.fp8.scaled_mm import ScaledMmRunner, kernel_spec, quantize_on_gpu, runs_kernels
from qplug_kernels.runtime import compile_kernel

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
needs_fp8 = pytest.mark.skipif(
    not (torch.cuda.is_available() and runs_kernels(torch.device("cuda"))), reason="needs FP8 tensor cores"
)


def weights_of(weight, bias):
    return Fp8Weights(*pack_weight(weight), bias, weight.shape[1], weight.shape[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("architecture", ["sm_89", "sm_90a"])
def test_the_kernel_compiles_without_spills(dtype, architecture):
    compiled = compile_kernel(kernel_spec(dtype), architecture)
    assert compiled.cubin
    assert compiled.spilled_bytes == 0


def test_weights_keep_three_bits_of_mantissa():
    weight = torch.randn(7, 100)
    weights = weights_of(weight, None)
    assert weights.values.shape == (16, 112)
    torch.testing.assert_close(weights.decode(), weight, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    ("device", "runner_type"),
    [("cpu", ReferenceRunner), pytest.param("cuda", ScaledMmRunner, marks=[pytest.mark.gpu, needs_fp8])],
)
def test_each_row_stands_alone(device, runner_type):
    weight, bias = torch.randn(32, 64, device=device) / 64, torch.randn(32, device=device).half()
    input = torch.randn(6, 64, device=device).half()
    input[0], input[1, 3], input[2, -1], input[3] = 0, torch.nan, -torch.inf, 60000
    output = runner_type(weights_of(weight, bias))(input)
    assert torch.equal(output[0], bias)
    assert output[1:3].isnan().all()
    expected = input[3:].float() @ weight.T + bias
    assert ((output[3:] - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("outputs", [7, 32])
def test_an_fp16_product_always_has_a_bias_for_cutlass_to_take_its_type_from(outputs, monkeypatch):
    def as_cutlass(values, matrix, row_scales, column_scales, bias, out_dtype, use_fast_accum):
        product = values.float() @ matrix.float() * row_scales * column_scales
        return product.bfloat16().view(out_dtype) if bias is None else (product + bias).to(bias.dtype)

    monkeypatch.setattr(torch, "_scaled_mm", as_cutlass)
    monkeypatch.setattr("qplug_kernels.fp8.scaled_mm.quantize_on_gpu", quantize_rows)
    weights = weights_of(torch.randn(outputs, 64) / 8, None)
    runner = ScaledMmRunner(weights)
    for dtype in (torch.float16, torch.bfloat16):
        input = torch.randn(5, 64).to(dtype)
        torch.testing.assert_close(runner(input), ReferenceRunner(weights)(input))


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (5, 1024), (300, 1040), (3, 32768), (2, 32784), (70000, 48)])
def test_the_kernel_rounds_like_the_reference(dtype, shape):
    rows = torch.randn(shape, device="cuda").to(dtype)
    (values, scales), (expected_values, expected_scales) = quantize_on_gpu(rows), quantize_rows(rows)
    assert torch.equal(scales, expected_scales)
    assert torch.equal(values.view(torch.uint8), expected_values.view(torch.uint8))


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias_dtype", [None, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("rows", "features", "outputs"), [(1, 100, 7), (33, 1280, 640), (257, 320, 1000), (8, 6144, 1536)]
)
def test_the_layer_agrees_with_the_reference(dtype, bias_dtype, rows, features, outputs):
    bias = None if bias_dtype is None else torch.randn(outputs, device="cuda").to(bias_dtype)
    weights = weights_of(torch.randn(outputs, features, device="cuda") / features**0.5, bias)
    input = torch.randn(1, rows, features, device="cuda").to(dtype)
    output, expected = ScaledMmRunner(weights)(input), ReferenceRunner(weights)(input)
    assert (output.shape, output.dtype, output.is_contiguous()) == (expected.shape, dtype, True)
    # FP8 tensor cores add with fewer bits than FP32, and BF16 outputs keep eight.
    assert (output - expected).float().norm() < 0.006 * expected.float().norm()
