"""The stored form of a weight's codes and scales, in any number of bits.

A weight [N, K] is cut into tiles of 16 channels (a band) by 64 features, in the order of the tensor cores'
registers. Lane 4g + t of a warp has 16 pairs of codes in each tile. Its pair 4w + 2u + h is for channel
2g + h and the features 16w + 8u + 2t + e, where e is 0 or 1.

The bits of a code are split into planes of 8, 4, 2 and 1, from the lowest bits up. A tile holds the planes
one after the other, and a plane of b bits holds b words of 32 bits for each lane in turn. Half e of those
words holds the lane's codes e, from the lowest bits up, so that one shift and one mask give a pair.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.runtime.params import ceil_div

BAND = 16
TILE_FEATURES = 64
_BYTES_A_BIT = BAND * TILE_FEATURES // 8


@dataclass(frozen=True)
class Unpacking:
    """The parameter of the kernels' template. `name` is a struct of `unpacking.cuh`."""

    name: str
    bits: int
    group: int

    @property
    def tile_bytes(self) -> int:
        return self.bits * _BYTES_A_BIT

    def scale_bytes(self, tiles: int = 1) -> int:
        """The bytes of the FP16 scales that this many tiles of one band need."""
        return ceil_div(tiles * TILE_FEATURES, self.group) * BAND * 2

    def macros(self) -> dict[str, str | int]:
        return {"UNPACKING": self.name, "GROUP": self.group}


@dataclass(frozen=True)
class Tiles:
    """A weight that kernels can read, with `codes` from `pack_codes` and FP16 `scales` from `by_band`."""

    codes: Tensor
    scales: Tensor
    out_features: int
    in_features: int
    unpacking: Unpacking


def pack_codes(codes: Tensor, bits: int, zero: int) -> Tensor:
    """Pack uint8 [N, K] as uint8 [bands, tiles, 128 * bits]. The code `zero` fills what lies past N or K."""
    outputs, features = codes.shape
    padded = functional.pad(codes, (0, -features % TILE_FEATURES, 0, -outputs % BAND), value=zero)
    bands, tiles = len(padded) // BAND, padded.shape[1] // TILE_FEATURES
    # band, g, h, tile, w, u, t, e -> band, tile, g, t, w, u, h, e
    pairs = padded.reshape(bands, 8, 2, tiles, 4, 2, 4, 2).permute(0, 3, 1, 6, 4, 5, 2, 7)
    planes = []
    for width, lowest in _planes(bits):
        # word, byte of a half, place in that byte, e
        fields = (pairs >> lowest & 2**width - 1).reshape(bands, tiles, -1, 2, 8 // width, 2)
        plane = sum(field << place * width for place, field in enumerate(fields.unbind(-2)))
        planes.append(torch.as_tensor(plane).mT.flatten(2))
    return torch.cat(planes, 2)


def unpack_codes(packed: Tensor, outputs: int, features: int) -> Tensor:
    """The uint8 [N, K] that `pack_codes` was given."""
    (bands, tiles, size), pairs = packed.shape, []
    for width, lowest in _planes(size // _BYTES_A_BIT):
        plane = packed.narrow(2, lowest * _BYTES_A_BIT, width * _BYTES_A_BIT).unflatten(2, (-1, 2, 2)).mT
        fields = torch.stack([plane >> shift & 2**width - 1 for shift in range(0, 8, width)], -2)
        pairs.append(fields.view(bands, tiles, 8, 4, 4, 2, 2, 2) << lowest)
    codes: Tensor = sum(pairs[1:], pairs[0]).permute(0, 2, 6, 1, 4, 5, 3, 7)
    return codes.flatten(3).flatten(0, 2)[:outputs, :features]


def by_band(values: Tensor, count: int) -> Tensor:
    """Arrange a number for each group, [N, groups], as [bands, count, 16] with zeros in the rest."""
    padded: Tensor = functional.pad(values, (0, count - values.shape[1], 0, -len(values) % BAND))
    return padded.reshape(-1, BAND, count).mT.contiguous()


def by_row(values: Tensor, outputs: int, count: int | None = None) -> Tensor:
    """The [N, count] that `by_band` was given."""
    return values.mT.flatten(0, 1)[:outputs, :count]


def _planes(bits: int) -> list[tuple[int, int]]:
    """The width of each plane, and the lowest bit of a code that it holds."""
    return [(width, bits - bits % (2 * width)) for width in (8, 4, 2, 1) if bits & width]
