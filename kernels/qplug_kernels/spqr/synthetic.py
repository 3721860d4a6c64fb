"""Packed weights drawn at random, for benchmarks and tests: a kernel's speed doesn't depend on the values."""

from __future__ import annotations

import torch

from qplug_kernels.spqr.packing import (
    MAX_CODE,
    TILE,
    DenseCodes,
    Layout,
    Outliers,
    PackedWeight,
    pack,
    padded,
)

# The least value and the range of a tile's A, B, C and D, as in a layer whose weights spread by about 0.02.
_RECORD_RANGES = ((0.0005, 0.0005), (0.2, 0.2), (-12.0, 4.0), (-9.0, 2.0))
_OUTLIER_SPREAD = 0.1


def random_packed(
    out_features: int,
    in_features: int,
    outlier_share: float,
    layout: Layout = "csr",
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> PackedWeight:
    """Random codes, a random permutation, and each weight an outlier with that probability."""
    generator = torch.Generator(device).manual_seed(seed)
    rows, columns = padded(out_features), padded(in_features)

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, device=device)

    def codes(*shape: int) -> torch.Tensor:
        return torch.randint(MAX_CODE + 1, shape, generator=generator, device=device, dtype=torch.uint8)

    tiles = columns // TILE
    records = torch.stack([low + span * uniform(rows // TILE, tiles) for low, span in _RECORD_RANGES], dim=-1)
    dense = DenseCodes(codes(rows, columns), codes(rows, tiles), codes(rows, tiles), records.half())
    outlier_rows, outlier_columns = (uniform(out_features, columns) < outlier_share).nonzero(as_tuple=True)
    values = torch.randn(len(outlier_rows), generator=generator, device=device) * _OUTLIER_SPREAD
    outliers = Outliers(outlier_rows, outlier_columns, values.half())
    return pack((out_features, in_features), dense, outliers, uniform(columns).argsort(), layout)
