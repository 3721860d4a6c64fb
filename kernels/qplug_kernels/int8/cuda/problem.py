"""A GEMM as far as choosing and compiling its kernel go: sizes and kinds, and no tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from qplug_kernels.int8.weights import K_ALIGNMENT, aligned
from qplug_kernels.runtime import ELEMENT_TYPES
from qplug_kernels.runtime.params import ceil_div

Macros = dict[str, str | int]

VECTOR = 8
# L2 cannot keep a tensor of this size for another kernel anyway, so it had better keep the GEMM's operands.
_STREAMED_BYTES = 40 * 2**20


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
    """An output of [tokens, channels], summed over `taps` runs of `features`.

    pixels: for a convolution, the tokens in each image; 0 for a linear layer.
    planar: the output is [images, channels, pixels].
    other_channels: of further layers that read the same input.
    gate: the output is `values * gate(gates)`, each from weights with `channels` rows.
    gain: the output is multiplied by one before the addend is added.
    shift: a row for each image is added, in the place of an addend.
    rounded: the input is codes already.
    """

    tokens: int
    channels: int
    features: int
    sparse: bool
    dtype: torch.dtype
    bias_dtype: torch.dtype
    taps: int = 1
    pixels: int = 0
    other_channels: tuple[int, ...] = ()
    planar: bool = False
    smooth: bool = False
    norm: Literal["NO_NORM", "LAYER_NORM", "RMS_NORM"] = "NO_NORM"
    gate: str | None = None
    addend: bool = False
    gain: bool = False
    shift: bool = False
    relu: bool = False
    rotate: bool = False
    rounded: bool = False

    @property
    def widths(self) -> tuple[int, ...]:
        return self.channels, *self.other_channels

    @property
    def layers(self) -> int:
        return 2 if self.gate else len(self.widths)

    def channel_tiles(self, weight_rows: int) -> int:
        return sum(ceil_div(width, weight_rows // (2 if self.gate else 1)) for width in self.widths)

    @property
    def tap_features(self) -> int:
        return aligned(self.features)

    @property
    def least_row_threads(self) -> int:
        """Eight threads rotate a block between them."""
        return K_ALIGNMENT // VECTOR if self.rotate else 1

    @property
    def layout(self) -> Literal["VECTOR_ROWS", "ANY_ROWS", "PAIR_PLANES", "ANY_PLANES"]:
        narrow = self.dtype.itemsize == 2
        if self.planar:
            return "PAIR_PLANES" if narrow and self.pixels % 2 == 0 else "ANY_PLANES"
        return "VECTOR_ROWS" if narrow and not any(width % VECTOR for width in self.widths) else "ANY_ROWS"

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
            "ROTATE": bool(share) and self.rotate,
            "STREAM_INPUT": bool(share) and self._outgrows_l2(self.features),
            "NORM": self.norm if share else "NO_NORM",
        }

    def gemm_macros(self, own_share: RowShare | None) -> Macros:
        """For both GEMM kernels. `own_share` is set if the kernel quantizes its input itself."""
        return self.row_macros(own_share) | {
            "SOURCE": "OWN_CODES" if own_share else "IMAGE_CODES" if self.pixels else "ROW_CODES",
            "BIAS": ELEMENT_TYPES[self.bias_dtype],
            "SPARSE": self.sparse,
            "LAYERS": self.layers,
            "LAYOUT": self.layout,
            "STREAM_OUTPUT": self._outgrows_l2(sum(self.widths)),
            "GATE": (self.gate or "no_gate").upper(),
            "ADDEND": self.addend,
            "GAIN": self.gain,
            "SHIFT": self.shift,
            "RELU": self.relu,
        }
