"""The packed SpQR format, as spqr-quant and Hugging Face checkpoints hold it.

A *group* is 16 neighbouring weights of a row, a *tile* 16 groups one above the other, and a *band* a strip of
tiles, 16 rows high. Columns are in *stored order*: stored column j is the layer's column `permutation[j]`.

dense_weights: int64, one word for each group, band by band, then tile by tile, then row by row.
    Bits 0-2 are the scale's code, 3-5 the zero point's, and 6-53 the 16 weights'. Bits 54-61 of a tile's rows
    2k and 2k + 1 are byte k of its record: four halves A, B, C and D. A weight is s * (code - z), where
    s = A * (scale code - C) and z = B * (zero code - D), and every step is rounded to a half.
col_vals: int32, one word for each outlier: its column in bits 0-15, and a half to add in bits 16-31.
row_offsets: int32. In CSR there is a range of `col_vals` for each row. In PTCSR there is one for each band,
    which interleaves the band's 16 rows and pads the shorter ones with zero words.
in_perm: int32, optional: the permutation as pairs of 16-bit indices.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Layout = Literal["csr", "ptcsr"]

TILE = 16
CODE_BITS = 3
MAX_CODE = 7
# spqr-quant reads an outlier's column as a signed 16-bit number.
MAX_COLUMNS = 32768
TENSOR_DTYPES = {
    "dense_weights": torch.int64,
    "row_offsets": torch.int32,
    "col_vals": torch.int32,
    "in_perm": torch.int32,
}
_RECORD_SHIFT = 54


def padded(size: int) -> int:
    """A size rounded up to whole tiles."""
    return -(-size // TILE) * TILE


@dataclass(frozen=True)
class DenseCodes:
    """The dense part of an [M, N] weight, unpacked.

    weights: uint8 [M, N]. scales, zeros: uint8 [M, N / 16]. records: FP16 [M / 16, N / 16, 4], A to D.
    """

    weights: Tensor
    scales: Tensor
    zeros: Tensor
    records: Tensor


@dataclass(frozen=True)
class Outliers:
    """Three vectors of one length, sorted by row and then by column. `values` is FP16, the others int64."""

    rows: Tensor
    columns: Tensor
    values: Tensor


@dataclass(frozen=True)
class PackedWeight:
    """A layer's packed tensors. They describe the weight padded to whole tiles: `rows` by `columns`."""

    out_features: int
    in_features: int
    dense_weights: Tensor
    row_offsets: Tensor
    col_vals: Tensor
    in_perm: Tensor | None = None

    @property
    def rows(self) -> int:
        return padded(self.out_features)

    @property
    def columns(self) -> int:
        return padded(self.in_features)

    @property
    def layout(self) -> Layout:
        return "csr" if len(self.row_offsets) == self.rows + 1 else "ptcsr"

    @property
    def device(self) -> torch.device:
        return self.dense_weights.device

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSOR_DTYPES if (tensor := getattr(self, name)) is not None}

    def outlier_count(self) -> int:
        return int(self.col_vals.count_nonzero())

    def permutation(self) -> Tensor:
        """int64 [columns]: the layer's column that each stored column holds."""
        if self.in_perm is None:
            return torch.arange(self.columns, device=self.device)
        return self.in_perm.view(torch.int16).long() & 0xFFFF

    def unpack_dense(self) -> DenseCodes:
        """The codes are column-major, in which each step here and in decoding runs along whole columns."""
        words = self.dense_weights.view(self.rows // TILE, self.columns // TILE, TILE)
        by_strip = words.transpose(0, 1).reshape(-1, self.rows)
        weights = by_strip.new_empty(len(by_strip), TILE, self.rows, dtype=torch.uint8)
        for column in range(TILE):
            weights[:, column] = by_strip >> CODE_BITS * (2 + column)
        weights &= MAX_CODE
        first_byte = by_strip.byte().T
        scales, zeros = first_byte & MAX_CODE, first_byte >> CODE_BITS & MAX_CODE
        return DenseCodes(weights.view(-1, self.rows).T, scales, zeros, self.unpack_records())

    def unpack_records(self, copy: int = 0) -> Tensor:
        """FP16 [bands, tiles, 4], from the even rows' copies or, with `copy=1`, from the odd rows'."""
        words = self.dense_weights.view(self.rows // TILE, self.columns // TILE, TILE)
        return (words[..., copy::2] >> _RECORD_SHIFT).byte().view(torch.float16)

    def entry_rows(self) -> Tensor:
        """int64, like `col_vals`: the row that each entry belongs to, padding included."""
        count = len(self.col_vals)
        ranges = torch.repeat_interleave(self.row_offsets.diff().long(), output_size=count)
        if self.layout == "csr":
            return ranges
        return ranges * TILE + torch.arange(count, device=self.device) % TILE

    def unpack_outliers(self) -> Outliers:
        rows, entries = self.entry_rows(), self.col_vals
        if self.layout == "ptcsr":
            rows, order = rows.sort(stable=True)
            entries = entries[order]
        if not entries.all():
            rows, entries = rows[entries != 0], entries[entries != 0]
        return Outliers(rows, entries.long() & 0xFFFF, (entries >> 16).short().view(torch.float16))

    def with_layout(self, layout: Layout) -> PackedWeight:
        """The same weight with its outliers in that layout."""
        if layout == self.layout:
            return self
        outliers = pack_outliers(self.unpack_outliers(), self.rows, layout)
        return PackedWeight(self.out_features, self.in_features, self.dense_weights, *outliers, self.in_perm)

    @classmethod
    def from_tensors(cls, out_features: int, in_features: int, tensors: Mapping[str, Tensor]) -> PackedWeight:
        """Take tensors by name, unchecked. An empty `in_perm` means none, and an empty tensor any dtype."""
        in_perm, col_vals = tensors.get("in_perm"), tensors["col_vals"]
        return cls(
            out_features,
            in_features,
            tensors["dense_weights"],
            tensors["row_offsets"],
            col_vals if col_vals.numel() else col_vals.int().flatten(),
            in_perm if in_perm is not None and in_perm.numel() else None,
        )


def pack(
    shape: tuple[int, int], dense: DenseCodes, outliers: Outliers, permutation: Tensor | None, layout: Layout
) -> PackedWeight:
    """Pack a layer of `shape` [out_features, in_features], whose parts are padded to whole tiles."""
    in_perm = None if permutation is None else pack_permutation(permutation)
    return PackedWeight(
        *shape, pack_dense(dense), *pack_outliers(outliers, len(dense.weights), layout), in_perm
    )


def pack_permutation(permutation: Tensor) -> Tensor:
    return permutation.short().contiguous().view(torch.int32)


def pack_dense(dense: DenseCodes) -> Tensor:
    groups = dense.weights.view(len(dense.weights), -1, TILE)
    words = torch.zeros_like(dense.scales, dtype=torch.int64)
    for index, field in enumerate([dense.scales, dense.zeros, *groups.unbind(-1)]):
        words |= field.long() << CODE_BITS * index
    record_bytes = dense.records.contiguous().view(torch.uint8).repeat_interleave(2, dim=-1)
    return (
        words.view(-1, TILE, words.shape[1]).transpose(1, 2) | record_bytes.long() << _RECORD_SHIFT
    ).flatten()


def pack_outliers(outliers: Outliers, rows: int, layout: Layout) -> tuple[Tensor, Tensor]:
    """`row_offsets` and `col_vals` for a weight of that many padded rows."""
    entries = outliers.values.view(torch.int16).int() << 16 | outliers.columns.int()
    counts = torch.bincount(outliers.rows, minlength=rows)
    row_offsets = _offsets(counts)
    if layout == "csr":
        return row_offsets.int(), entries
    band_offsets = _offsets(counts.view(-1, TILE).amax(1) * TILE)
    rank_in_row = torch.arange(len(entries), device=entries.device) - row_offsets[outliers.rows]
    interleaved = entries.new_zeros(int(band_offsets[-1]))
    interleaved[band_offsets[outliers.rows // TILE] + rank_in_row * TILE + outliers.rows % TILE] = entries
    return band_offsets.int(), interleaved


def _offsets(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])
