"""Compiles the weight-only kernels with NVRTC, which needs no GPU, and checks the choice among them."""

import random

import pytest
import torch
from compiling import H100, RTX_3060, assert_compiles_cleanly
from random_packed import INT4, OTHERS

from qplug_kernels.decoder.rows import PendingKind
from qplug_kernels.weight_only.choice import SM80_TILES, SM90_TILES, choose
from qplug_kernels.weight_only.matvec import Matvec
from qplug_kernels.weight_only.product import Shape
from qplug_weight_only.packed import unpacking_of

DTYPES = (torch.float16, torch.bfloat16)
UNPACKINGS = [unpacking_of(format) for format in (*INT4, *OTHERS.values())]


def varied_shape(index, tokens, can_gate=True):
    gate = "silu" if can_gate and index % 2 else None
    return Shape(tokens, 4096, (1024, 1024) if gate else (1024, 255, 256), DTYPES[index // 2 % 2], gate)


@pytest.mark.parametrize(("index", "tile"), list(enumerate(SM90_TILES + SM80_TILES)), ids=repr)
def test_every_tile_compiles(index, tile):
    architecture = "sm_90a" if tile in SM90_TILES else ("sm_80", "sm_86", "sm_89", "sm_120")[index % 4]
    shape = varied_shape(index, tile.tokens, tile.blocks == 2)
    in_turn = UNPACKINGS[index % len(UNPACKINGS) :] + UNPACKINGS
    unpacking = next(each for each in in_turn if tile.takes(each, H100))
    assert_compiles_cleanly(tile.spec(shape, unpacking, H100), architecture)


@pytest.mark.parametrize("index", range(0, len(UNPACKINGS), 3))
def test_the_matvec_compiles(index):
    matvec = choose(varied_shape(index, (1, 2, 3, 8)[index % 4]), UNPACKINGS[index], "sm80", H100)
    assert_compiles_cleanly(matvec.spec(with_norm=index < 9), ("sm_90a", "sm_80")[index % 2])


@pytest.mark.parametrize(("addends", "architecture"), [(1, "sm_90a"), (2, "sm_80")])
def test_the_matvec_that_joins_the_residual_compiles(addends, architecture):
    shape = Shape(1, 8192 // addends, (1024, 1024), torch.bfloat16, "gelu_tanh")
    matvec = choose(shape, UNPACKINGS[0], "sm80", H100)
    assert_compiles_cleanly(matvec.spec(True, PendingKind(addends, True, shape.dtype)), architecture)


def test_every_shape_has_a_kernel_within_shared_memory():
    draw = random.Random(0)
    for _ in range(1000):
        tokens, features, channels = (round(2 ** draw.uniform(0, 17)) for _ in range(3))
        gate, unpacking = draw.choice([None, "silu"]), draw.choice(UNPACKINGS)
        shape = Shape(tokens, features, (channels,) * 2, torch.float16, gate)
        hopper, small = choose(shape, unpacking, "sm90", H100), choose(shape, unpacking, "sm80", RTX_3060)
        assert hopper.stages >= 1 if isinstance(hopper, Matvec) else hopper.stages(unpacking, H100) >= 3
        needed = small.shared_bytes if isinstance(small, Matvec) else small.shared_bytes(unpacking)
        assert needed <= RTX_3060.shared_bytes
