import random

import pytest

from qplug_kernels.runtime import DeviceInfo
from qplug_kernels.spqr.geometry import choose_geometry

H100 = DeviceInfo(0, (9, 0), 132, 227 << 10)
RTX_3060 = DeviceInfo(0, (8, 6), 28, 99 << 10)


@pytest.mark.parametrize("device", [H100, RTX_3060])
def test_every_tile_and_input_row_has_a_warp_and_every_slice_a_tile(device):
    draw = random.Random(0)
    for _ in range(2000):
        bands, tiles = int(2 ** draw.uniform(0, 14)), int(2 ** draw.uniform(0, 10))
        input_rows = draw.randint(1, 3)
        geometry = choose_geometry(16 * bands, 16 * tiles, input_rows, device)
        (blocks, passes, _), (_, slices, block_bands) = geometry.grid, geometry.block
        assert slices * block_bands <= 16
        assert blocks * block_bands >= bands
        assert (slices - 1) * geometry.slice_tiles < tiles <= slices * geometry.slice_tiles
        assert (passes - 1) * geometry.block_rows < input_rows <= passes * geometry.block_rows
        assert geometry.shared_bytes < device.shared_bytes


def test_many_rows_and_rows_too_long_for_shared_memory_are_left_to_a_gemm():
    assert choose_geometry(4096, 11008, 8, H100).grid == (132, 1, 1)
    assert choose_geometry(4096, 11008, 4, RTX_3060).grid == (28, 2, 1)
    assert choose_geometry(4096, 4096, 100, H100) is None
    assert choose_geometry(16, 32768, 1, RTX_3060) is None
