"""Compiles the INT8 kernels with NVRTC, which needs no GPU, and checks the choice of tiles."""

import random

import pytest
import torch
from compiling import H100, RTX_3060, assert_compiles_cleanly

from qplug_kernels.int8.cuda import Norm, matvec
from qplug_kernels.int8.cuda.cost_model import choose_tile
from qplug_kernels.int8.cuda.held_images import ImageShare, held_images_spec, image_share
from qplug_kernels.int8.cuda.images import image_specs
from qplug_kernels.int8.cuda.linear import quantize_rows_spec
from qplug_kernels.int8.cuda.problem import Problem
from qplug_kernels.int8.cuda.tiles import SM80_TILES, SM90_TILES, Sm80Tile, Sm90Tile


def problem(tokens=4096, channels=1280, features=320, sparse=False, dtype=torch.float16, **kind):
    return Problem(tokens, channels, features, sparse, dtype, dtype, **kind)


@pytest.mark.parametrize(("index", "tile"), list(enumerate(SM90_TILES)), ids=repr)
def test_every_sm90_tile_compiles(index, tile):
    assert_compiles_cleanly(tile.spec(problem(sparse=index % 2 == 0)), "sm_90a")


@pytest.mark.parametrize(("index", "tile"), list(enumerate(SM80_TILES)), ids=repr)
def test_every_sm80_tile_compiles(index, tile):
    architecture = ("sm_80", "sm_86", "sm_89", "sm_120")[index % 4]
    assert_compiles_cleanly(tile.spec(problem(sparse=index % 2 == 0)), architecture)


@pytest.mark.parametrize(
    "kind",
    [
        {"taps": 9, "pixels": 64, "addend": True, "sparse": True},
        {"taps": 9, "pixels": 64, "planar": True},
        {"taps": 9, "pixels": 49, "planar": True, "dtype": torch.float32},
        {"gate": "gelu", "dtype": torch.bfloat16},
        {"other_channels": (64, 7)},
        {"gate": "silu", "sparse": True},
        {"taps": 9, "pixels": 64, "shift": True},
        {"addend": True, "gain": True, "relu": True},
    ],
    ids=str,
)
def test_every_source_and_epilogue_compiles(kind):
    assert_compiles_cleanly(Sm90Tile(2, 32, True, (2, 1)).spec(problem(**kind)), "sm_90a")
    assert_compiles_cleanly(Sm80Tile(2, 16, 1).spec(problem(**kind)), "sm_80")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_the_quantize_passes_compile(architecture):
    norm = Norm(torch.ones(64), torch.zeros(64), 1e-5, groups=8, silu=True)
    for spec in (
        quantize_rows_spec(problem(features=100, dtype=torch.float32, smooth=True)),
        quantize_rows_spec(problem(features=6144, norm="LAYER_NORM")),
        quantize_rows_spec(problem(features=4096, norm="RMS_NORM", rotate=True)),
        *image_specs(torch.half, 64, planar=False, smooth=True, norm=norm, encode=True, rotate=True),
        *image_specs(torch.float32, 3, planar=True, smooth=True, norm=None, encode=True),
        *image_specs(torch.bfloat16, 64, planar=False, smooth=False, norm=norm, encode=False),
    ):
        assert_compiles_cleanly(spec, architecture)


@pytest.mark.parametrize(
    ("dtype", "rotate"), [(torch.half, False), (torch.bfloat16, False), (torch.half, True)]
)
def test_the_single_pass_over_images_compiles(dtype, rotate):
    assert_compiles_cleanly(held_images_spec(dtype, 8, smooth=not rotate, rotate=rotate), "sm_90a")


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((64, 64, 56, 56), torch.half, ImageShare(slabs=2, rounds=25)),
        ((64, 256, 56, 56), torch.half, ImageShare(slabs=8, rounds=25)),
        ((1, 328, 7, 7), torch.half, ImageShare(slabs=8, rounds=1)),
        ((1, 256, 56, 56), torch.half, None),
        ((16, 328, 7, 7), torch.half, None),
        ((64, 256, 64, 64), torch.half, None),
        ((64, 12, 8, 8), torch.half, None),
        ((64, 4104, 1, 2), torch.half, None),
        ((64, 64, 8, 8), torch.float32, None),
    ],
)
def test_which_images_are_rounded_in_one_pass(shape, dtype, expected):
    assert image_share(shape, dtype, H100) == expected


def random_problems():
    draw = random.Random(0)
    for _ in range(300):
        kind = draw.choice(
            [{}, {"gate": "gelu"}, {"addend": True}, {"other_channels": (8, 8)}, {"taps": 9, "pixels": 1}]
        )
        tokens, channels, features = (round(2 ** draw.uniform(0, 16)) for _ in range(3))
        yield problem(tokens, channels, features, draw.random() < 0.5, **kind)


def test_every_shape_has_a_tile_within_shared_memory():
    for each in random_problems():
        tile = choose_tile(each, "sm90", H100)
        assert tile.fixed_bytes(each) + 3 * tile.stage_bytes(each) <= H100.shared_bytes
        assert choose_tile(each, "sm80", RTX_3060).shared_bytes(each) < RTX_3060.shared_bytes


def test_a_block_that_quantizes_for_itself_meets_one_tile_of_tokens():
    for each in random_problems():
        for tile in SM90_TILES:
            if tile.own_codes:
                assert tile.clusters(each, 132) % tile.counts(each)[1] == 0


@pytest.mark.parametrize(("kernel", "device"), [("sm90", H100), ("sm80", RTX_3060)])
def test_decoding_takes_one_launch(kernel, device):
    assert choose_tile(problem(1, 11008, 4096), kernel, device).own_codes


@pytest.mark.parametrize(
    ("tokens", "features", "steps"),
    [(1, 14336, {"smooth": True}), (3, 2048, {"norm": "RMS_NORM", "gate": "silu", "smooth": True})],
)
def test_the_matvec_compiles(tokens, features, steps):
    problem = Problem(tokens, 4096, features, False, torch.bfloat16, torch.bfloat16, rotate=True, **steps)
    assert_compiles_cleanly(matvec.fitting(problem, H100).spec("norm" in steps), "sm_90a")
