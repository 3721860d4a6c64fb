"""Compiles the 4-bit kernels with NVRTC, which needs no GPU, and checks the choice among them."""

import random

import pytest
import torch
from compiling import H100, RTX_3060, assert_compiles_cleanly
from random_int4 import INT4

from qplug_kernels.weight_only.choice import SM80_TILES, SM90_TILES, choose
from qplug_kernels.weight_only.matvec import Matvec
from qplug_kernels.weight_only.product import Shape

DTYPES = (torch.float16, torch.bfloat16)


def varied_shape(index, tokens, can_gate=True):
    gate = "silu" if can_gate and index % 2 else None
    return Shape(tokens, 4096, (1024, 1024) if gate else (1024, 255, 256), DTYPES[index // 2 % 2], gate)


@pytest.mark.parametrize(("index", "tile"), list(enumerate(SM90_TILES + SM80_TILES)), ids=repr)
def test_every_tile_compiles(index, tile):
    architecture = "sm_90a" if tile in SM90_TILES else ("sm_80", "sm_86", "sm_89", "sm_120")[index % 4]
    shape = varied_shape(index, tile.tokens, tile.blocks == 2)
    assert_compiles_cleanly(tile.spec(shape, INT4[index % 3], H100), architecture)


@pytest.mark.parametrize(("index", "tokens"), list(enumerate([1, 2, 3, 8])))
def test_the_matvec_compiles(index, tokens):
    matvec = choose(varied_shape(index, tokens), INT4[index % 3], "sm80", H100)
    assert_compiles_cleanly(matvec.spec(with_norm=index < 2), ("sm_90a", "sm_80")[index % 2])


def test_every_shape_has_a_kernel_within_shared_memory():
    draw = random.Random(0)
    for _ in range(300):
        tokens, features, channels = (round(2 ** draw.uniform(0, 17)) for _ in range(3))
        gate, group = draw.choice([None, "silu"]), draw.choice(INT4)
        shape = Shape(tokens, features, (channels,) * 2, torch.float16, gate)
        hopper, small = choose(shape, group, "sm90", H100), choose(shape, group, "sm80", RTX_3060)
        assert hopper.stages >= 1 if isinstance(hopper, Matvec) else hopper.stages(group, H100) >= 3
        needed = small.shared_bytes if isinstance(small, Matvec) else small.shared_bytes(group)
        assert needed < RTX_3060.shared_bytes
