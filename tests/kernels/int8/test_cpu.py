import contextlib
import dataclasses
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_int8 import random_weights

from qplug_kernels.int8 import cpu, dispatch
from qplug_kernels.int8.cpu import choice, inputs
from qplug_kernels.int8.cpu.products import PackedFilters
from qplug_kernels.int8.cpu.saturation import SplitCodes, SplitWeights
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.reference import TorchConv, TorchLinear, quantize_groups
from qplug_kernels.int8.weights import MAX_FEATURES

pytestmark = pytest.mark.skipif(cpu.obstacle() is not None, reason="needs oneDNN's INT8 kernels")

# The processors that this one can play: AVX-512 VNNI, AVX-VNNI, and neither.
PRODUCTS = ["plain"] * choice.reads_plain_matrices() + ["packed"] * choice.sums_are_exact() + ["split"]
DTYPES = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])
THREE_BY_THREE = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
POINTWISE = ConvGeometry((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))


@pytest.fixture(autouse=True, scope="module")
def two_threads():
    """The suite runs on one thread, and some of oneDNN's faults show only with several."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@contextlib.contextmanager
def offering(product):
    with (
        mock.patch.object(choice, "reads_plain_matrices", lambda: product == "plain"),
        mock.patch.object(choice, "sums_are_exact", lambda *_: product != "split"),
    ):
        yield


def runners(product, weights, geometry=None):
    """Return the CPU's runner and the reference."""
    with offering(product):
        runner = cpu.ConvRunner(weights, geometry) if geometry else cpu.LinearRunner(weights)
    return runner, TorchConv(weights, geometry) if geometry else TorchLinear(weights)


@st.composite
def layers(draw, taps=1, most_features=300):
    torch.manual_seed(draw(st.integers(0, 999)))
    outputs, features = draw(st.integers(1, 70)), draw(st.integers(1, most_features) | st.just(128))
    rotated, bias = draw(st.booleans()), draw(st.sampled_from([None, torch.float32, torch.bfloat16]))
    # Rotated sums are exact in any order only for the small integers of `values`, unsmoothed.
    smooth = not rotated and draw(st.booleans())
    stored = features + -features % 64 if rotated else features
    weights = random_weights(
        outputs, stored, draw(st.booleans()), taps=taps, smooth=smooth, bias=bias, device="cpu"
    )
    return dataclasses.replace(weights, in_features=features, rotated=rotated)


def values(*shape, dtype):
    return (torch.randn(shape) * 40).round().div(32).to(dtype)


def assert_same(output, expected):
    torch.testing.assert_close(output, expected, equal_nan=True)
    for memory_format in (torch.contiguous_format, torch.channels_last)[: 1 + (output.ndim == 4)]:
        assert output.is_contiguous(memory_format=memory_format) >= expected.is_contiguous(
            memory_format=memory_format
        )


@pytest.mark.parametrize("product", PRODUCTS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(layers(), st.lists(st.integers(1, 9), max_size=2), DTYPES)
def test_linear_layers_match_the_reference(product, weights, rows, dtype):
    runner, reference = runners(product, weights)
    input = values(*rows, weights.in_features, dtype=dtype)
    assert_same(runner(input), reference(input))
    assert runner.restore is None or torch.equal(runner.restore(), weights.values)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("product", PRODUCTS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.integers(1, 3), st.booleans(), DTYPES)
def test_convolutions_match_the_reference(product, data, batch, channels_last, dtype):
    def pair(least, most):
        return data.draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    geometry = POINTWISE
    if data.draw(st.integers(0, 2)):
        stride, padding = ((1, 1), "same") if data.draw(st.booleans()) else (pair(1, 3), pair(0, 3))
        geometry = ConvGeometry.of(torch.nn.Conv2d(1, 1, pair(1, 4), stride, padding, pair(1, 2)))
    weights = data.draw(layers(geometry.kernel_size[0] * geometry.kernel_size[1], 80))
    runner, reference = runners(product, weights, geometry)
    size = [geometry.span(axis) + extra for axis, extra in enumerate(pair(0, 9))]
    input = values(batch, weights.in_features, *size, dtype=dtype)
    input = input.relu() if data.draw(st.booleans()) else input
    input = input.contiguous(memory_format=torch.channels_last) if channels_last else input
    given_input, expected = input.clone(), reference(input)
    # The second call packs the weights for this shape, and the third has another.
    for images in (slice(None), slice(None), slice(1)):
        assert_same(runner(input[images]), expected[images])
    assert torch.equal(input, given_input)
    assert runner.restore is None or torch.equal(runner.restore(), weights.values)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(("kernel", "stride", "channels"), [(3, 2, 320), (4, 4, 32)])
def test_a_strided_convolution_is_right_on_narrow_images(product, kernel, stride, channels):
    geometry = ConvGeometry.of(torch.nn.Conv2d(1, 1, kernel, stride))
    weights = random_weights(29, channels, sparse=False, taps=kernel**2, device="cpu")
    runner, reference = runners(product, weights, geometry)
    # One column of output, and then two. A width that comes twice has the weights packed for it.
    for width in (kernel, kernel, kernel + stride - 1, kernel + stride, kernel + stride, kernel):
        input = values(2, channels, 13, width, dtype=torch.float32)
        assert_same(runner(input), reference(input))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(
    ("outputs", "kernel", "stride", "padding", "shape"),
    # A vertical stride on an image one pixel wide, and then strided 1x1 convolutions.
    [(16, (2, 1), (stride, 1), 0, (3, 320, 14, 1)) for stride in (3, 4)]
    + [
        (outputs, (1, 1), stride, padding, (3, 216, 4, 12))
        for outputs in (62, 63)
        for stride, padding in [((2, 2), 0), ((2, 3), 0), ((2, 1), 0), ((3, 2), 1)]
    ],
)
def test_a_strided_convolution_is_right_on_every_call(product, outputs, kernel, stride, padding, shape):
    geometry = ConvGeometry.of(torch.nn.Conv2d(1, 1, kernel, stride, padding))
    weights = random_weights(outputs, shape[1], sparse=False, taps=kernel[0] * kernel[1], device="cpu")
    runner, reference = runners(product, weights, geometry)
    input = values(*shape, dtype=torch.float32)
    expected = reference(input)
    for _ in range(20):
        assert_same(runner(input), expected)


@pytest.mark.parametrize("shape", [(1, 5000), (7, 300), (70, 1000)])
def test_the_codes_are_the_references(shape):
    input, input_scale = torch.randn(shape), torch.rand(shape[1])
    codes, _ = inputs.quantize_rows(input, input_scale, rotated=False)
    assert torch.equal(codes, quantize_groups(input * input_scale)[0])


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("geometry", [None, POINTWISE, THREE_BY_THREE])
@pytest.mark.parametrize("rotated", [False, True])
def test_zeros_give_the_bias_and_what_is_not_finite_gives_nan_in_its_own_group(product, geometry, rotated):
    taps = 9 if geometry is THREE_BY_THREE else 1
    weights = random_weights(8, 64, sparse=False, taps=taps, bias=torch.float32, device="cpu")
    runner, reference = runners(product, dataclasses.replace(weights, rotated=rotated), geometry)
    input = values(5, 64, *((6, 6) if geometry else ()), dtype=torch.float32)
    input[0] = 0
    input.view(5, -1)[1:4, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    expected = reference(input)
    assert expected[1:4].isnan().all()
    assert_same(runner(input), expected)
    assert_same(torch.cat([runner(group) for group in input.split(1)]), expected)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("rows", [1, 2, 100])
@pytest.mark.parametrize("features", [64, MAX_FEATURES])
def test_the_worst_case_does_not_saturate(product, rows, features):
    weights = random_weights(2, features, sparse=False, device="cpu")
    weights.values[0], weights.values[1] = 127, -127
    input = torch.ones(rows, features)
    input[1::2] = -1
    torch.testing.assert_close(runners(product, weights)[0](input), TorchLinear(weights)(input))


@pytest.mark.parametrize("product", PRODUCTS)
def test_nor_does_a_convolutions(product):
    weights = random_weights(2, 512, sparse=False, taps=9, device="cpu")
    weights.values[0], weights.values[1] = 127, -127
    input = torch.ones(1, 512, 5, 5)
    runner, _ = runners(product, weights, THREE_BY_THREE)
    torch.testing.assert_close(runner(input), TorchConv(weights, THREE_BY_THREE)(input))


def bell_shaped(outputs, features):
    """Weights like trained ones, of which few neighbours are both large."""
    weights = random_weights(outputs, features, sparse=False, device="cpu")
    weights.values[:, :features] = quantize_groups(torch.randn(outputs, features))[0]
    return weights


@pytest.mark.parametrize("rows", [1, 2, 70])
@pytest.mark.parametrize("features", [1, 386, 771, 4099])
def test_split_weights_are_exact_beside_the_largest_codes(rows, features):
    matrix = torch.randint(-127, 128, (37, features), dtype=torch.int8)
    matrix[0], matrix[1], matrix[2] = 127, -127, 0
    product = SplitWeights(matrix, torch.ones(37))
    codes = torch.randint(100, 128, (rows, features), dtype=torch.int8)
    codes[1::2] *= -1
    exact = codes.double() @ matrix.double().T
    torch.testing.assert_close(product(codes, 1.0, None).double(), exact, rtol=2e-7, atol=0)
    assert torch.equal(product.matrix(), matrix)


@pytest.mark.parametrize("geometry", [None, THREE_BY_THREE])
@pytest.mark.parametrize(
    ("pair", "least", "passes"), [(254, 0, 1), (254, -2, 1), (254, -3, 2), (200, -36, 1), (200, -37, 2)]
)
def test_codes_are_split_only_where_a_pair_could_saturate(geometry, pair, least, passes):
    matrix = torch.full((8, 64 * (9 if geometry else 1)), pair // 2, dtype=torch.int8)
    codes = torch.full((2, 4, 4, 64) if geometry else (2, 64), 127, dtype=torch.int8)
    codes[1] = least
    product = SplitCodes(matrix, torch.ones(8), geometry)
    with mock.patch.object(product, "_product", wraps=product._product) as packed:
        output = product(codes, 1.0, None)
    assert len(packed.call_args.args[0]) == passes * len(codes)
    assert torch.equal(output.double(), choice._exact_sums(codes, matrix, geometry))


def test_weights_like_trained_ones_take_one_product_and_little_more_memory():
    weights = bell_shaped(256, 768)
    runner, reference = runners("split", weights)
    assert isinstance(runner._product, SplitWeights)
    assert runner.extra_bytes < 1.07 * weights.values.nbytes
    input = values(9, 768, dtype=torch.float32)
    assert_same(runner(input), reference(input))
    assert torch.equal(runner.restore(), weights.values)


@pytest.mark.parametrize("fault", ["narrow", "repacked"])
def test_a_processor_that_gets_a_strided_convolution_wrong_runs_the_reference_for_it(monkeypatch, fault):
    convolve = PackedFilters._convolve_codes

    def faulty(self, *arguments):
        output = convolve(self, *arguments)
        is_hit = output.shape[2] <= 2 if fault == "narrow" else self._packed_shape is not None
        return output + 1000 * (is_hit and self._geometry[0] != (1, 1))

    strided = ConvGeometry.of(torch.nn.Conv2d(1, 1, 3, 2, 1))
    weights = random_weights(8, 16, sparse=False, taps=9, device="cpu")
    assert dispatch.conv_runner(weights, strided, "auto").implementation.startswith("cpu")
    monkeypatch.setattr(PackedFilters, "_convolve_codes", faulty)
    for trial in ("_packed_is_right", "_split_is_right"):
        monkeypatch.setattr(choice, trial, getattr(choice, trial).__wrapped__)
    assert dispatch.conv_runner(weights, THREE_BY_THREE, "auto").implementation.startswith("cpu")
    assert (
        dispatch.conv_runner(weights, strided, "auto").implementation
        == "reference (onednn::qconv_pointwise failed its check)"
    )


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_copy_is_counted_and_the_stored_weights_keep_their_range(product):
    weights = random_weights(256, 512, sparse=False, device="cpu")
    stored = weights.values.clone()
    runner, _ = runners(product, weights)
    assert 0 <= runner.extra_bytes / stored.nbytes - (product != "plain") < 0.3
    assert (runner.restore is not None) == (product != "plain")
    assert torch.equal(weights.values, stored)


def test_layers_that_read_one_input_alike_share_its_codes_while_it_lives():
    input, scale = torch.randn(4, 64), torch.rand(64)
    codes, _ = inputs.quantize_rows(input, scale, True)
    assert inputs.quantize_rows(input, scale.clone(), True)[0] is codes
    for other in ((scale, False), (scale.flip(0), True), (None, True)):
        inputs.quantize_rows(input, scale, True)
        assert not torch.equal(inputs.quantize_rows(input, *other)[0], codes)
    del input
    assert inputs._last is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, lambda x: x.numpy()])
@pytest.mark.parametrize("rotated", [False, True])
def test_an_input_that_has_changed_is_rounded_again(mode, alias, rotated):
    with mode():
        input = torch.randn(4, 64)
        inputs.quantize_rows(input, None, rotated)
        alias(input)[-1, -1] = 50
        codes, _ = inputs.quantize_rows(input, None, rotated)
        assert torch.equal(codes, inputs.quantize_rows(input.clone(), None, rotated)[0])


@pytest.mark.extended
@pytest.mark.skipif(torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="the limit is x86's")
def test_a_limit_on_the_instruction_set_is_noticed():
    script = (
        "from qplug_kernels.int8.cpu.choice import *; "
        "print(obstacle(), obstacle(ConvGeometry.of(torch.nn.Conv2d(1, 1, 3, 2))), "
        "sums_are_exact(), sums_are_exact(True), reads_plain_matrices())"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["None", "None", "False", "False", "False"]
