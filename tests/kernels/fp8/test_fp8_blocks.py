import pytest
import torch
from torch.nn import functional

from qplug_kernels.fp8 import block_scaled_mm
from qplug_kernels.fp8.block_scaled_mm import BlockScaledMmRunner, block_obstacle, block_runner
from qplug_kernels.fp8.blocks import (
    BlockReferenceRunner,
    BlockWeights,
    pack_blocks,
    quantize_groups,
    round_blocks,
)
from qplug_kernels.runtime import compile_kernel

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
SHAPES = [(1, 100, 7), (1, 1024, 256), (33, 1280, 640), (257, 320, 1000), (8, 512, 32)]
needs_blocks = pytest.mark.skipif(
    not torch.cuda.is_available() or block_obstacle(torch.device("cuda")) is not None, reason="needs Hopper"
)


def weights_of(outputs, features, device="cpu"):
    """Each block has a size of its own, so that a scale in the wrong place shows."""
    sizes = (
        torch.rand(8, 10).add(0.1).repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :features]
    )
    weight = (torch.randn(outputs, features) * sizes / features**0.5).to(device)
    bias = torch.randn(outputs, device=device)
    return weight, BlockWeights(*pack_blocks(*round_blocks(weight)), bias, features, outputs)


def test_the_kernel_compiles_without_spills():
    compiled = compile_kernel(block_scaled_mm.group_kernel_spec(torch.bfloat16), "sm_90a")
    assert compiled.cubin
    assert compiled.spilled_bytes == 0


def test_weights_keep_three_bits_of_mantissa():
    weight, weights = weights_of(130, 300)
    assert (weights.values.shape, weights.scale.shape) == ((144, 384), (2, 3))
    torch.testing.assert_close(weights.decode(), weight, rtol=2**-4, atol=1e-5)


@pytest.mark.parametrize(("rows", "features", "outputs"), SHAPES[1:])
def test_the_operands_have_the_layouts_that_torch_asks_for(rows, features, outputs, monkeypatch):
    def as_kernel(input):
        values, scales = quantize_groups(functional.pad(input, (0, 0, 0, -len(input) % 16)))
        return values, scales.T.contiguous().T

    def as_cublas(values, matrix, scales, weight_scales, out_dtype):
        (count, width), columns = values.shape, matrix.shape[1]
        assert (scales.stride(), matrix.stride()) == ((1, count), (1, width))
        is_by_row = weight_scales.shape[1] == columns
        assert weight_scales.stride() == ((columns, 1) if is_by_row else (1, width // 128))
        by_weight = weight_scales.repeat_interleave(128, 0).repeat_interleave(1 if is_by_row else 128, 1)
        return ((values.float() * scales.repeat_interleave(128, 1)) @ (matrix.float() * by_weight)).to(
            out_dtype
        )

    monkeypatch.setattr(torch, "_scaled_mm", as_cublas)
    monkeypatch.setattr(block_scaled_mm, "quantize_groups_on_gpu", as_kernel)
    weights, input = weights_of(outputs, features)[1], torch.randn(1, rows, features)
    torch.testing.assert_close(BlockScaledMmRunner(weights)(input), BlockReferenceRunner(weights)(input))


@pytest.mark.gpu
@needs_blocks
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 128), (5, 1024), (300, 1152), (70000, 256)])
def test_the_kernel_rounds_like_the_reference(dtype, shape):
    rows = torch.randn(shape, device="cuda").to(dtype)
    values, scales = block_scaled_mm.quantize_groups_on_gpu(rows)
    expected_values, expected_scales = quantize_groups(functional.pad(rows, (0, 0, 0, -len(rows) % 16)))
    assert torch.equal(scales, expected_scales)
    assert torch.equal(values.view(torch.uint8), expected_values.view(torch.uint8))


@pytest.mark.gpu
@needs_blocks
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "features", "outputs"), SHAPES)
def test_the_layer_agrees_with_the_reference_and_replays(dtype, rows, features, outputs):
    weights = weights_of(outputs, features, "cuda")[1]
    runner, input = block_runner(weights), torch.randn(1, rows, features, device="cuda").to(dtype)
    assert runner.implementation == "torch._scaled_mm"
    runner(input)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = runner(input)
    input.normal_()
    graph.replay()
    expected = BlockReferenceRunner(weights)(input)
    assert (output.shape, output.dtype, output.is_contiguous()) == (expected.shape, dtype, True)
    assert (output - expected).float().norm() < 0.006 * expected.float().norm()
