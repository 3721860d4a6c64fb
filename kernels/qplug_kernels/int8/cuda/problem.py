"""A GEMM as far as choosing and compiling its kernel go: sizes and kinds, and no tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from qplug_kernels.int8.weights import aligned
from qplug_kernels.runtime import ELEMENT_TYPES

Macros = dict[str, str | int]

VECTOR = 8
# L2 cannot keep a tensor of this size for another kernel anyway, so it had better keep the GEMM's operands.
_STREAMED_BYTES = 40 * 2**20


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


@dataclass(frozen=True)
class RowShare:
    """How `rows.cuh` spreads a row over threads: `threads` of them hold `vectors` times 8 values each."""

    threads: int
    vectors: int

    @classmethod
    def among(cls, threads: int, features: int) -> RowShare:
        return cls(threads, ceil_div(aligned(features), VECTOR * threads))


@dataclass(frozen=True)
class Problem:
    """`layers` outputs of [tokens, channels], each summed over `taps` runs of `features`.

    pixels: for a convolution, the tokens in each image; 0 for a linear layer.
    planar: the output is [images, channels, pixels].
    geglu: the weights have 2 * channels rows, values and then gates.
    """

    tokens: int
    channels: int
    features: int
    sparse: bool
    dtype: torch.dtype
    bias_dtype: torch.dtype
    taps: int = 1
    pixels: int = 0
    layers: int = 1
    planar: bool = False
    smooth: bool = False
    layer_norm: bool = False
    geglu: bool = False
    addend: bool = False

    @property
    def tap_features(self) -> int:
        return aligned(self.features)

    @property
    def layout(self) -> Literal["VECTOR_ROWS", "ANY_ROWS", "PAIR_PLANES", "ANY_PLANES"]:
        narrow = self.dtype.itemsize == 2
        if self.planar:
            return "PAIR_PLANES" if narrow and self.pixels % 2 == 0 else "ANY_PLANES"
        return "VECTOR_ROWS" if narrow and self.channels % VECTOR == 0 else "ANY_ROWS"

    def _outgrows_l2(self, width: int) -> bool:
        return self.tokens * width * self.dtype.itemsize >= _STREAMED_BYTES

    def row_macros(self, share: RowShare | None) -> Macros:
        """For `rows.cuh`. A kernel that does not quantize passes `None`, and so is compiled once for all."""
        return {
            "ELEMENT": ELEMENT_TYPES[self.dtype],
            "ROW_THREADS": share.threads if share else 1,
            "ROW_VECTORS": share.vectors if share else 1,
            "ROWS_ALIGNED": not share or self.features % VECTOR == 0,
            "SMOOTH": bool(share) and self.smooth,
            "STREAM_INPUT": bool(share) and self._outgrows_l2(self.features),
            "LAYER_NORM": bool(share) and self.layer_norm,
        }

    def gemm_macros(self, own_share: RowShare | None) -> Macros:
        """For both GEMM kernels. `own_share` is set if the kernel quantizes its input itself."""
        return self.row_macros(own_share) | {
            "SOURCE": "OWN_CODES" if own_share else "IMAGE_CODES" if self.pixels else "ROW_CODES",
            "BIAS": ELEMENT_TYPES[self.bias_dtype],
            "SPARSE": self.sparse,
            "LAYERS": self.layers,
            "LAYOUT": self.layout,
            "STREAM_OUTPUT": self._outgrows_l2(self.layers * self.channels),
            "GEGLU": self.geglu,
            "ADDEND": self.addend,
        }
