import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_int8 import random_weights
from torch.nn import functional

from qplug_kernels.int8 import packing, reference
from qplug_kernels.int8.dispatch import conv_runner, linear_runner
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.packing import load_rows
from qplug_kernels.int8.weights import MAX_FEATURES

DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def specified(input, weights, exact_sums):
    """The formulas of weights.py in numpy, for an input with its groups first and its channels second."""

    def by_channel(vector):
        return vector.float().numpy().reshape(-1, *[1] * (input.ndim - 2))

    smoothed = input.float().numpy()
    if weights.input_scale is not None:
        smoothed = smoothed * by_channel(weights.input_scale)
    peak = np.abs(smoothed).max(tuple(range(1, input.ndim)), keepdims=True).clip(min=np.float32(1e-30))
    codes = torch.from_numpy(np.rint(smoothed * (np.float32(127) / peak))).double()
    output = exact_sums(codes).float().numpy() * (peak / np.float32(127)) * by_channel(weights.scale)
    if weights.bias is not None:
        output = output + by_channel(weights.bias)
    return torch.from_numpy(output).to(input.dtype)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(pairs(1, 20), st.integers(1, 3200), st.booleans(), st.booleans(), DTYPES, st.none() | DTYPES)
def test_linear_follows_the_specification_bit_for_bit(sizes, features, sparse, smooth, dtype, bias):
    rows, outputs = sizes
    weights = random_weights(outputs, features, sparse=sparse, smooth=smooth, bias=bias, device="cpu")
    matrix = load_rows(weights, slice(None))
    input = torch.randn(rows, features).to(dtype)
    expected = specified(input, weights, lambda inputs: inputs @ matrix.double().T)
    assert torch.equal(linear_runner(weights, "reference")(input), expected)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.builds(ConvGeometry, pairs(1, 4), pairs(1, 3), pairs(1, 2), pairs(0, 3), pairs(0, 3)),
    *(pairs(7, 12), st.integers(1, 3), st.integers(1, 130), st.booleans(), st.booleans(), DTYPES),
)
def test_conv_follows_the_specification_bit_for_bit(geometry, size, batch, channels, sparse, last, dtype):
    taps = geometry.kernel_size[0] * geometry.kernel_size[1]
    weights = random_weights(5, channels, taps=taps, sparse=sparse, smooth=True, bias=dtype, device="cpu")
    matrix = load_rows(weights, slice(None))
    kernel = matrix.view(5, *geometry.kernel_size, channels).movedim(3, 1).double()
    (top, left), (bottom, right) = geometry.padding_before, geometry.padding_after

    def exact_sums(inputs):
        padded = functional.pad(inputs, (left, right, top, bottom))
        return functional.conv2d(padded, kernel, stride=geometry.stride, dilation=geometry.dilation)

    memory_format = torch.channels_last if last and channels > 1 else torch.contiguous_format
    input = torch.randn(batch, channels, *size).to(dtype, memory_format=memory_format)
    output = conv_runner(weights, geometry, "reference")(input)
    assert torch.equal(output, specified(input, weights, exact_sums))
    assert output.shape[2:] == geometry.output_size(*size)
    assert output.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("patch_elements", [1, 2000, 6000])
def test_working_in_pieces_changes_nothing(monkeypatch, patch_elements):
    weights = random_weights(7, 8, taps=9, sparse=True, bias=torch.float32, device="cpu")
    runner = conv_runner(weights, ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), "reference")
    input = torch.randn(3, 8, 6, 6) * torch.tensor([1, 10, 100]).view(3, 1, 1, 1)
    whole = runner(input)
    monkeypatch.setattr(reference, "_PATCH_ELEMENTS", patch_elements)
    monkeypatch.setattr(packing, "_CPU_BLOCK_ELEMENTS", 150)
    assert torch.equal(runner(input), whole)
    assert torch.equal(runner(input[1:2]), whole[1:2])


def test_sums_stay_exact_at_the_largest_size():
    weights = random_weights(2, MAX_FEATURES, sparse=False, device="cpu")
    weights.values.fill_(127)[1, ::2] = -127
    weights.values[1, -1] = 126
    sums = reference.ExactProduct(weights)(torch.full((1, MAX_FEATURES), 127, dtype=torch.int8))
    assert sums.tolist() == [[127 * 127 * MAX_FEATURES, -127]]


@pytest.mark.parametrize("kernel", ["reference", "auto"])
@pytest.mark.parametrize("features", [40, 2100])
def test_each_row_stands_alone(kernel, features):
    weights = random_weights(6, features, smooth=True, bias=torch.float32, sparse=False, device="cpu")
    runner = linear_runner(weights, kernel)
    input = torch.randn(5, features)
    input[0], input[1, 3], input[2, -1] = 0, torch.nan, -torch.inf
    output = runner(input)
    assert torch.equal(output[0], weights.bias)
    assert output[1:3].isnan().all()
    assert torch.equal(output[3:], runner(input[3:]))


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True])
def test_the_reference_is_the_same_on_a_gpu(sparse):
    weights = random_weights(70, 300, taps=9, sparse=sparse, smooth=True, bias=torch.float16, device="cpu")
    on_gpu = type(weights)(
        *(part.cuda() if torch.is_tensor(part) else part for part in vars(weights).values())
    )
    geometry = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    input = torch.randn(2, 300, 9, 9)
    output = conv_runner(on_gpu, geometry, "reference")(input.cuda())
    assert torch.equal(output.cpu(), conv_runner(weights, geometry, "reference")(input))
