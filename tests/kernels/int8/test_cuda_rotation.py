"""The CUDA kernels rotate partly in TF32, which may move a code by one."""

import dataclasses

import pytest
import torch
from random_int8 import random_weights
from torch import nn

from qplug_kernels.int8.cuda import ConvRunner, LinearRunner, Norm
from qplug_kernels.int8.cuda.tiles import SM80_TILES, SM90_TILES
from qplug_kernels.int8.dispatch import conv_runner, linear_runner
from qplug_kernels.int8.geometry import ConvGeometry

pytestmark = pytest.mark.gpu

KERNELS = [pytest.param("sm90", marks=pytest.mark.hopper), "sm80"]
OWN_TILES = [
    *(pytest.param("sm90", tile, marks=pytest.mark.hopper) for tile in SM90_TILES if tile.own_codes),
    *(("sm80", tile) for tile in SM80_TILES if tile.own_codes),
]


def revealing(features):
    """A layer whose outputs are its input's codes, times their scale."""
    weights = random_weights(features + -features % 64, features, False, smooth=True, rotate=True)
    identity = torch.eye(weights.out_features, dtype=torch.int8, device="cuda")
    return dataclasses.replace(weights, values=identity, scale=torch.ones_like(weights.scale))


def assert_within_one_code(actual, expected):
    steps = [each.flatten(1).abs().amax(1, keepdim=True) / 127 for each in (actual, expected)]
    torch.testing.assert_close(*steps, rtol=2**-9, atol=0)
    moved = ((actual.flatten(1) / steps[0]).round() - (expected.flatten(1) / steps[1]).round()).abs()
    assert moved.max() <= 1
    assert moved.mean() < 0.03


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("rows", "features"), [(1, 1), (1, 4096), (300, 64), (77, 100), (700, 1544), (40, 14336)]
)
def test_rows(kernel, rows, features):
    weights, x = revealing(features), torch.randn(rows, features, device="cuda")
    assert_within_one_code(LinearRunner(weights, kernel)(x), linear_runner(weights, "reference")(x))


@pytest.mark.parametrize(("kernel", "tile"), OWN_TILES, ids=repr)
def test_tiles_that_quantize_for_themselves(kernel, tile):
    weights, x = revealing(136), torch.randn(401, 136, device="cuda")
    assert_within_one_code(
        LinearRunner(weights, kernel, tile=tile)(x), linear_runner(weights, "reference")(x)
    )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("channels", [3, 136])
def test_images(kernel, memory_format, channels):
    weights, geometry = revealing(channels), ConvGeometry.of(nn.Conv2d(1, 1, 1))
    x = torch.randn(3, channels, 19, 7, device="cuda").contiguous(memory_format=memory_format)
    actual = ConvRunner(weights, geometry, kernel)(x)
    assert actual.is_contiguous(memory_format=memory_format)
    assert_within_one_code(actual, conv_runner(weights, geometry, "reference")(x))


@pytest.mark.hopper
@pytest.mark.parametrize("channels", [8, 136, 1024])
def test_one_pass_over_images_rounds_as_two_do(channels):
    weights, geometry = revealing(channels), ConvGeometry.of(nn.Conv2d(1, 1, 1))
    x = torch.randn(48, 19, 7, channels, device="cuda").half().permute(0, 3, 1, 2)
    assert torch.equal(*(ConvRunner(weights, geometry, kernel)(x) for kernel in ("sm90", "sm80")))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("sparse", [False, True])
@torch.no_grad()
def test_after_norms(kernel, sparse):
    def assert_close(actual, expected):
        assert (actual - expected).norm() < 0.004 * expected.norm()

    x = torch.randn(2, 9, 11, 160, device="cuda").half()
    rows, groups = nn.LayerNorm(160).cuda().half(), nn.GroupNorm(8, 160).cuda().half()
    weights = random_weights(72, 160, sparse, smooth=True, rotate=True)
    fused = LinearRunner(weights, kernel, Norm.of(rows, x.dtype, x.device))(x)
    assert_close(fused, linear_runner(weights, "reference")(rows.float()(x.float())))

    x, geometry = x.permute(0, 3, 1, 2), ConvGeometry.of(nn.Conv2d(1, 1, 3))
    weights = random_weights(72, 160, sparse, taps=9, smooth=True, rotate=True)
    fused = ConvRunner(weights, geometry, kernel, Norm.of(groups, x.dtype, x.device, silu=True))(x)
    assert_close(
        fused, conv_runner(weights, geometry, "reference")(nn.functional.silu(groups.float()(x.float())))
    )
