"""What the kernels are told of a weight's format."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qplug_kernels.weight_only.layout import BAND, TILE_FEATURES
from qplug_kernels.weight_only.scaling import Scaling

# The bits of the exponent and of the mantissa of E2M1 and E4M3, and how many magnitudes are finite.
_SMALL_FLOATS = ((2, 1, 8), (4, 3, 127))


def _magnitudes(exponent: int, mantissa: int, count: int) -> list[float]:
    steps = [divmod(code, 2**mantissa) for code in range(count)]
    unit = 2.0 ** (2 - 2 ** (exponent - 1) - mantissa)
    return [unit * ((2**mantissa + step) * 2 ** (power - 1) if power else step) for power, step in steps]


@functools.cache
def _small_float(levels: Sequence[float]) -> tuple[int, int] | None:
    """The bits of the exponent and of the mantissa, if the levels are all the numbers of such a float."""
    for exponent, mantissa, count in _SMALL_FLOATS:
        above = _magnitudes(exponent, mantissa, count)
        if list(levels) == [-each for each in above[:0:-1]] + above:
            return exponent, mantissa
    return None


def codes_of(indices: Tensor, levels: Sequence[float]) -> Tensor:
    """The stored uint8 codes for places among the levels. A small float's code is its own bits."""
    if not (widths := _small_float(levels)):
        return indices
    zero = len(levels) // 2
    return torch.where(indices < zero, 2 ** sum(widths) + zero - indices, indices - zero)


def indices_of(codes: Tensor, levels: Sequence[float]) -> Tensor:
    """The places that `codes_of` was given. A code that is no level gives one beyond them."""
    if not (widths := _small_float(levels)):
        return codes
    zero, sign = len(levels) // 2, 2 ** sum(widths)
    return torch.where(codes < sign, zero + codes, zero + sign - codes)


@functools.cache
def _kind_of(levels: Sequence[float]) -> str | None:
    """The struct of `levels.cuh` that decodes these levels."""
    if isinstance(levels, range):
        # BF16 has to hold each of them exactly.
        fits = levels[0] >= -256 and levels[0] + 2 ** (len(levels) - 1).bit_length() <= 256
        return f"Integers<{(len(levels) - 1).bit_length()},{levels[0]}>" if fits else None
    if widths := _small_float(levels):
        return "SmallFloats<{},{}>".format(*widths)
    if (
        len(levels) != 16
        or not levels[7] <= 0 <= levels[8]
        or any(abs(each) not in range(128) for each in levels)
    ):
        return None
    magnitudes = bytes(int(abs(level)) for level in levels)
    words = (int.from_bytes(magnitudes[start : start + 4], "little") for start in range(0, 16, 4))
    return f"Table<{','.join(map(hex, words))}>"


@dataclass(frozen=True)
class Unpacking:
    """The parameter of the kernels' template. `levels` are a range or a tuple."""

    levels: Sequence[float]
    scaling: Scaling

    @property
    def obstacle(self) -> str | None:
        """Why no kernel can read this format."""
        if _kind_of(self.levels) is None:
            return "no kernel has this format's levels"
        if self.scaling.group < 16 or self.scaling.group.bit_count() != 1:
            return "the kernels' groups are powers of two, from 16 up"
        return None

    @property
    def tile_bytes(self) -> int:
        return (len(self.levels) - 1).bit_length() * BAND * TILE_FEATURES // 8

    def band_bytes(self, tiles: int = 1) -> int:
        """What this many tiles of one band take in shared memory, with their records."""
        return tiles * self.tile_bytes + self.scaling.record_bytes(tiles)

    def macros(self) -> dict[str, str | int]:
        own: dict[str, str | int] = {
            "LEVELS": str(_kind_of(self.levels)),
            "ROW_SCALES": self.scaling.has_row_scales,
        }
        lowest = {"LOWEST_LEVEL": int(self.levels[0])} if self.scaling.zero_points else {}
        return {**own, **lowest, **self.scaling.macros()}


@dataclass(frozen=True)
class Tiles:
    """A weight that kernels can read, with `codes` from `pack_codes` and `scales` from `Scaling.pack`.

    `row_scales` is FP32 [bands, 1, 16], if the scaling has them.
    """

    codes: Tensor
    scales: Tensor
    row_scales: Tensor | None
    out_features: int
    in_features: int
    unpacking: Unpacking
