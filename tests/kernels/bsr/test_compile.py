"""Every kernel compiles with NVRTC, which needs no GPU."""

import pytest
import torch

from qplug_kernels.bsr.launcher import KERNEL_DTYPES
from qplug_kernels.bsr.schedule import MASK_BITS
from qplug_kernels.bsr.tiles import TILES
from qplug_kernels.runtime import compile_kernel

pytest.importorskip("cuda.bindings")

# The architecture, and the shared memory of a block on the smallest GPU that runs the kernel.
TARGETS = {"sm90": ("sm_90a", 227 * 1024), "sm80": ("sm_80", 99 * 1024)}
EVERY_TILE = [tile for by_block in TILES.values() for tiles in by_block.values() for tile in tiles]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_each_tile_compiles_and_fits(tile, dtype):
    architecture, shared_bytes = TARGETS[tile.family]
    compiled = compile_kernel(tile.spec(dtype), architecture)
    assert compiled.spilled_bytes == 0
    assert "(C75" not in compiled.log, "the assembler serialized wgmma, or ignored setmaxnreg"
    assert tile.shared_bytes <= shared_bytes
    assert tile.rows <= MASK_BITS
    if tile.family == "sm90" and tile.warpgroups == 2:
        # With fewer at the start, the consumers would wait forever for the registers that they claim.
        assert "Used 168 registers" in compiled.log


@pytest.mark.parametrize("architecture", ["sm_89", "sm_100", "sm_120"])
def test_the_portable_kernel_compiles_for_later_gpus(architecture):
    assert compile_kernel(TILES["sm80"][64][0].spec(torch.float16), architecture).spilled_bytes == 0
