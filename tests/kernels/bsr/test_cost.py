"""The choices that measurements on an H100 call for, wherever they are not close."""

import pytest
import torch

from qplug_kernels.bsr import cost
from qplug_kernels.bsr.schedule import make_schedule
from qplug_kernels.bsr.tiles import TILES
from qplug_kernels.bsr.weight import BsrWeight

H100_MULTIPROCESSORS = 132


def choice(mask, block, tokens):
    """The tile that would run, or `None` for dense."""
    pattern = BsrWeight.from_dense(mask.repeat_interleave(16, 0).repeat_interleave(16, 1).half(), 16)
    estimates = {
        tile: cost.kernel_us(
            tile, cost.Work.of(make_schedule(pattern, tile.rows)), tokens, H100_MULTIPROCESSORS
        )
        for tile in TILES["sm90"][block]
    }
    best = min(estimates, key=estimates.get)
    shape = (len(mask) * block,) * 2
    return None if cost.dense_beats_kernel(estimates[best], shape, tokens, H100_MULTIPROCESSORS) else best


@pytest.mark.parametrize(
    ("size", "block", "sparsity", "tokens", "tile_tokens"),
    [
        (4096, 64, 0.6, 16384, 256),
        (4096, 32, 0.8, 16384, 256),
        (4096, 64, 0.8, 16, 64),
        (4096, 64, 0.8, 512, 128),
        (4096, 32, 0.2, 16384, None),
        (4096, 16, 0.5, 16384, None),
        (4096, 32, 0.5, 128, None),
        (1024, 32, 0.5, 512, None),
    ],
)
def test_random_masks(size, block, sparsity, tokens, tile_tokens):
    tile = choice(torch.rand(size // block, size // block) >= sparsity, block, tokens)
    assert (tile and tile.tokens) == tile_tokens


def test_one_long_row_matters_only_while_nothing_else_fills_the_gpu():
    mask = torch.eye(128, dtype=torch.bool)
    assert choice(mask, 32, 16) is not None
    mask[0] = True
    assert choice(mask, 32, 16) is None
    assert choice(mask, 32, 16384) is not None
