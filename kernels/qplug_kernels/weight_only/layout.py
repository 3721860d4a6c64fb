"""The stored form of a weight's codes, in any number of bits.

A weight [N, K] is cut into tiles of 16 channels (a band) by 64 features, in the order of the tensor cores'
registers. Lane 4g + t of a warp has 16 pairs of codes in each tile. Its pair 4w + 2u + h is for channel
2g + h and the features 16w + 8u + 2t + e, where e is 0 or 1.

With codes of b bits, a lane has b words of 32 bits. The halves e of those words are one stream of its codes
e, from the lowest bits up, so that one shift and one mask give a pair. A tile holds a run of gcd(b, 4) words
for each lane in turn, which is one load, and then the next runs.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

BAND = 16
TILE_FEATURES = 64
_BYTES_A_BIT = BAND * TILE_FEATURES // 8


def pack_codes(codes: Tensor, bits: int, zero: int) -> Tensor:
    """Pack uint8 [N, K] as uint8 [bands, tiles, 128 * bits]. The code `zero` fills what lies past N or K."""
    outputs, features = codes.shape
    padded = functional.pad(codes, (0, -features % TILE_FEATURES, 0, -outputs % BAND), value=zero)
    bands, tiles = len(padded) // BAND, padded.shape[1] // TILE_FEATURES
    # band, g, h, tile, w, u, t, e -> band, tile, g, t, e, w, u, h
    streams = padded.reshape(bands, 8, 2, tiles, 4, 2, 4, 2).permute(0, 3, 1, 6, 7, 4, 5, 2).flatten(5)
    # tile, lane, e, run, word, byte -> tile, run, lane, word, e, byte
    halves = join_bits(streams, bits).view(bands * tiles, 32, 2, -1, math.gcd(bits, 4), 2)
    return halves.permute(0, 3, 1, 4, 2, 5).reshape(bands, tiles, -1)


def unpack_codes(packed: Tensor, outputs: int, features: int) -> Tensor:
    """The uint8 [N, K] that `pack_codes` was given."""
    # band, tile, g, t, e, w, u, h -> band, g, h, tile, w, u, t, e
    codes = _split_lanes(_by_pair(packed)).permute(0, 2, 7, 1, 5, 6, 3, 4)
    return codes.flatten(3).flatten(0, 2)[:outputs, :features]


def unpack_rows(packed: Tensor, rows: Tensor, features: int) -> Tensor:
    """The uint8 [n, K] at the indices [n]. Only their own lanes are unpacked."""
    both = _split_lanes(_by_pair(packed)[rows // BAND, :, rows % BAND // 2])
    codes = torch.where(rows.view(-1, 1, 1, 1, 1, 1) % 2 == 0, both[..., 0], both[..., 1])
    return codes.permute(0, 1, 4, 5, 2, 3).flatten(1)[:, :features]


def _by_pair(packed: Tensor) -> Tensor:
    """View the bytes as [bands, tiles, g, t, e, run, word, byte]."""
    run = math.gcd(packed.shape[2] // _BYTES_A_BIT, 4)
    return torch.unflatten(packed, 2, (-1, 8, 4, run, 2, 2)).permute(0, 1, 3, 4, 6, 2, 5, 7)


def _split_lanes(halves: Tensor) -> Tensor:
    """From bytes [..., run, word, byte] to codes [..., w, u, h]."""
    stream = halves.flatten(-3)
    return torch.unflatten(split_bits(stream, stream.shape[-1] // 2), -1, (4, 2, 2))


def join_bits(values: Tensor, bits: int) -> Tensor:
    """Write the low bits of uint8 [..., count] as one stream of bytes, from the lowest bits up."""
    common = math.gcd(bits, 8)
    fields = torch.unflatten(values.bitwise_and(2**bits - 1), -1, (-1, 8 // common))
    stream = fields.new_zeros(*fields.shape[:-1], bits // common)
    for index, field in enumerate(fields.unbind(-1)):
        byte, place = divmod(index * bits, 8)
        stream[..., byte] |= field << place
        if place + bits > 8:
            stream[..., byte + 1] |= field >> 8 - place
    return stream.flatten(-2)


def split_bits(stream: Tensor, bits: int) -> Tensor:
    """The uint8 [..., count] that `join_bits` was given."""
    common, fields = math.gcd(bits, 8), []
    runs = stream.unflatten(-1, (-1, bits // common))
    for index in range(8 // common):
        byte, place = divmod(index * bits, 8)
        field = runs[..., byte] >> place
        fields.append(field | runs[..., byte + 1] << 8 - place if place + bits > 8 else field)
    return torch.stack(fields, -1).flatten(-2).bitwise_and_(2**bits - 1)
