"""The CUDA convolutions against the reference. Without a bias they must agree bit for bit."""

import pytest
import torch
from random_int8 import random_weights
from torch import nn
from torch.nn import functional

from qplug_kernels.int8.cuda import ConvRunner, Norm, group_norm
from qplug_kernels.int8.cuda.cost_model import candidate_tiles
from qplug_kernels.int8.cuda.held_images import image_share
from qplug_kernels.int8.dispatch import conv_runner
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.runtime import device_info

pytestmark = pytest.mark.gpu

kernels = pytest.mark.parametrize("kernel", [pytest.param("sm90", marks=pytest.mark.hopper), "sm80"])
sparsities = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
memory_formats = pytest.mark.parametrize(
    "memory_format", [torch.contiguous_format, torch.channels_last], ids=str
)


def convolution(channels, outputs, sparse=False, smooth=True, **window):
    geometry = ConvGeometry.of(nn.Conv2d(1, 1, **(window or {"kernel_size": 3, "padding": 1})))
    taps = geometry.kernel_size[0] * geometry.kernel_size[1]
    return random_weights(outputs, channels, sparse, taps=taps, smooth=smooth), geometry


def images(*shape, memory_format=torch.channels_last, dtype=torch.float16):
    return torch.randn(*shape, device="cuda").to(dtype, memory_format=memory_format)


def reference(weights, geometry, x):
    return conv_runner(weights, geometry, "reference")(x)


@kernels
@sparsities
@memory_formats
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": 1},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": 1, "stride": 2},
        {"kernel_size": (2, 5), "padding": (3, 0), "stride": (1, 3), "dilation": (4, 2)},
        {"kernel_size": (4, 2), "padding": "same"},
        {"kernel_size": 1, "padding": 2, "stride": 8},
        {"kernel_size": 14, "stride": 14},
    ],
    ids=str,
)
def test_windows(kernel, sparse, memory_format, window):
    weights, geometry = convolution(136, 72, sparse, **window)
    x = images(3, 136, 19, 30, memory_format=memory_format)
    actual = ConvRunner(weights, geometry, kernel)(x)
    assert actual.is_contiguous(memory_format=memory_format)
    assert torch.equal(actual, reference(weights, geometry, x))


@pytest.mark.hopper
def test_a_window_beyond_tma_names_the_kernel_that_runs():
    assert ConvRunner(*convolution(3, 8, kernel_size=14, stride=14), "sm90").implementation == "sm80"


@kernels
@memory_formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("channels", "outputs", "size"), [(3, 7, 5), (1, 1, 1), (64, 64, 40)])
def test_odd_sizes_and_dtypes(kernel, memory_format, dtype, channels, outputs, size):
    weights, geometry = convolution(channels, outputs, smooth=False)
    x = images(2, channels, size, size, memory_format=memory_format, dtype=dtype)
    assert torch.equal(ConvRunner(weights, geometry, kernel)(x), reference(weights, geometry, x))


@kernels
@sparsities
def test_each_kind_of_tile(kernel, sparse):
    weights, geometry = convolution(192, 328, sparse)
    x = images(7, 192, 61, 59)
    expected = reference(weights, geometry, x)
    tiles = candidate_tiles(ConvRunner(weights, geometry, kernel).problem(x), kernel, device_info(x.device))
    for tile in {
        (t.rows, getattr(t, "cluster", None), getattr(t, "depth", 0) == 1): t for t in tiles
    }.values():
        assert torch.equal(ConvRunner(weights, geometry, kernel, tile=tile)(x), expected), tile


@kernels
def test_an_image_does_not_depend_on_its_batch(kernel):
    runner = ConvRunner(*convolution(64, 64), kernel)
    x = images(4, 64, 9, 9)
    x[0] *= 1000
    x[1, 5, 3, 3] = torch.nan
    together = runner(x)
    assert not together[1].isfinite().any()
    assert torch.equal(together[2:3], runner(x[2:3]))


@pytest.mark.hopper
@pytest.mark.parametrize(("dtype", "smooth"), [(torch.bfloat16, True), (torch.float16, False)])
@pytest.mark.parametrize(
    "shape", [(64, 8, 1, 2), (49, 328, 9, 7), (48, 256, 56, 56), (50, 2048, 7, 7), (8, 4096, 3, 2)], ids=str
)
def test_images_that_are_rounded_in_one_pass(shape, dtype, smooth):
    weights, geometry = convolution(shape[1], 16, smooth=smooth, kernel_size=1)
    x = images(*shape, dtype=dtype)
    assert image_share(shape, x.dtype, device_info(x.device))
    # Each block of a cluster gets to hold a peak that the others must hear of.
    for index, image in enumerate(x):
        image.flatten(1)[-1, index * (shape[2] * shape[3] - 1) // (len(x) - 1)] = -50 - index
    x[1] = 0
    assert torch.equal(ConvRunner(weights, geometry, "sm90")(x), reference(weights, geometry, x))


@kernels
def test_addends(kernel):
    weights, geometry = convolution(64, 136)
    runner = ConvRunner(weights, geometry, kernel)
    x, residual = images(5, 64, 13, 11), images(5, 136, 13, 11)
    embedding = torch.randn(5, 136, device="cuda").half()
    expected = reference(weights, geometry, x)
    assert torch.equal(runner(x, residual), expected + residual)
    assert torch.equal(runner(x, embedding), expected + embedding[:, :, None, None])


def random_norm(channels, silu):
    weight, bias = torch.randn(2, channels, device="cuda").half()
    norm = Norm(weight.clone(), bias.clone(), 1e-5, groups=8, silu=silu)

    def apply(x):
        normalized = functional.group_norm(x.double(), 8, weight.double(), bias.double()).float()
        return functional.silu(normalized) if silu else normalized

    return norm, apply


@kernels
@memory_formats
def test_group_norm_and_silu_in_the_quantize_pass(kernel, memory_format):
    weights, geometry = convolution(80, 64)
    norm, apply = random_norm(80, silu=True)
    x = images(3, 80, 33, 20, memory_format=memory_format) * 2 + 100
    actual, expected = ConvRunner(weights, geometry, kernel, norm)(x), reference(weights, geometry, apply(x))
    assert actual.is_contiguous(memory_format=torch.channels_last)
    # A few codes round the other way. Quantization itself costs 2e-2.
    assert (actual - expected).norm() < 2e-3 * expected.norm()


@memory_formats
@pytest.mark.parametrize("silu", [False, True])
def test_group_norm_alone(memory_format, silu):
    norm, apply = random_norm(328, silu)
    x = images(2, 328, 70, 70, memory_format=memory_format) + 5
    torch.testing.assert_close(group_norm(x, norm).float(), apply(x), rtol=1e-3, atol=1e-4)
