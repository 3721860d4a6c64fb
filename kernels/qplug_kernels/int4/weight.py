"""The stored form of a 4-bit weight. A weight is `code * scale`, with a code from -8 to 7."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.runtime.params import ceil_div
from qplug_kernels.weight_only.product import BAND

GROUPS = (128, 64, 32)
MIN_CODE, MAX_CODE = -8, 7
TILE_FEATURES = 64
TILE_BYTES = BAND * TILE_FEATURES // 2


@dataclass(frozen=True)
class Int4Weight:
    """[N, K] in tiles of 16 channels (a band) by 64 features, which tensor cores take as they are.

    codes: uint8 [bands, tiles, 512]. Byte `16(4g + t) + 4w + 2e + u` of a tile is for its feature
        `16w + 8u + 2t + e`, with channel 2g in the low nibble and 2g + 1 in the high one. A nibble is the
        code plus 8.
    scales: FP16 [bands, groups, 16], of either sign. The groups are contiguous and cover the tiles.

    What lies past N or K has a code of zero.
    """

    codes: Tensor
    scales: Tensor
    out_features: int
    in_features: int

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, group: int) -> Int4Weight:
        """From int8 codes [N, K] and FP16 scales [N, groups]. A last group may be short."""
        outputs, features = codes.shape
        bands, tiles = ceil_div(outputs, BAND), ceil_div(features, TILE_FEATURES)
        missing_rows, missing_groups = -outputs % BAND, tiles * TILE_FEATURES // group - scales.shape[1]
        padded = functional.pad(codes, (0, -features % TILE_FEATURES, 0, missing_rows))
        low, high = (padded - MIN_CODE).to(torch.uint8).unflatten(0, (-1, 2)).unbind(1)
        # band, g, tile, w, u, t, e -> band, tile, g, t, w, e, u
        pairs = (low | high << 4).reshape(bands, 8, tiles, 4, 2, 4, 2).permute(0, 2, 1, 5, 3, 6, 4)
        by_band = functional.pad(scales, (0, missing_groups, 0, missing_rows)).unflatten(0, (bands, BAND))
        return cls(pairs.reshape(bands, tiles, TILE_BYTES), by_band.mT.contiguous(), outputs, features)

    @property
    def group(self) -> int:
        return self.codes.shape[1] * TILE_FEATURES // self.scales.shape[1]

    def unpack(self) -> tuple[Tensor, Tensor]:
        """What `pack` was given."""
        bands, tiles, _ = self.codes.shape
        pairs = (
            self.codes.view(bands, tiles, 8, 4, 4, 2, 2).permute(0, 2, 1, 4, 6, 3, 5).reshape(8 * bands, -1)
        )
        codes = torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1).view(torch.int8).add_(MIN_CODE)
        rows, groups = slice(self.out_features), slice(ceil_div(self.in_features, self.group))
        return codes[rows, : self.in_features], self.scales.mT.flatten(0, 1)[rows, groups]

    def dequantize(self) -> Tensor:
        """FP32 [N, K], exactly."""
        codes, scales = self.unpack()
        return scales.float().repeat_interleave(self.group, 1)[:, : self.in_features] * codes

    def check(self) -> None:
        """Raises `ValueError` unless the tensors fit the sizes. Any byte is a valid pair of codes."""
        bands, tiles = ceil_div(self.out_features, BAND), ceil_div(self.in_features, TILE_FEATURES)
        groups = {group_of(self.in_features, most) for most in GROUPS}
        expected = {
            "codes": (torch.uint8, [[bands, tiles, TILE_BYTES]]),
            "scales": (
                torch.float16,
                [[bands, tiles * TILE_FEATURES // size, BAND] for size in sorted(groups)],
            ),
        }
        for name, (dtype, shapes) in expected.items():
            tensor = getattr(self, name)
            if tensor.dtype != dtype or list(tensor.shape) not in shapes:
                wanted = " or ".join(map(str, shapes))
                raise ValueError(
                    f'"{name}" must be {dtype} {wanted}, but is {tensor.dtype} {list(tensor.shape)}'
                )
        if not self.scales.isfinite().all():
            raise ValueError('"scales" holds NaN or inf')


def group_of(features: int, most: int) -> int:
    """The largest size up to `most` that divides the features, or else the smallest."""
    return next((size for size in GROUPS if size <= most and features % size == 0), GROUPS[-1])
