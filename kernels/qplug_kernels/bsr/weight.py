"""A block-sparse weight as three plain tensors, and its conversions."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_SIZES = (16, 32, 64, 128)
_VALUE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class BsrWeight:
    """An [N, K] matrix in block compressed sparse row form. The layout is the same on every device.

    crow_indices: [block rows + 1] int32, where each block row starts in the other two tensors.
    col_indices: [blocks] int32, each block's column, ascending within a row.
    values: [blocks, block, block] floating point, row-major. Blocks that overhang `shape` are zero there.
    """

    crow_indices: Tensor
    col_indices: Tensor
    values: Tensor
    shape: tuple[int, int]

    @classmethod
    def from_dense(cls, weight: Tensor, block: int, mask: Tensor | None = None) -> BsrWeight:
        """Pack an [N, K] weight without its zero blocks, nor those that a bool `mask` over blocks lacks."""
        blocks = split_into_blocks(weight.detach(), block)
        stored = blocks.any(dim=(2, 3))
        if mask is not None:
            stored &= mask
        crow_indices = functional.pad(stored.sum(1).cumsum(0), (1, 0)).int()
        shape = (weight.shape[0], weight.shape[1])
        return cls(crow_indices, stored.nonzero()[:, 1].int(), blocks[stored].contiguous(), shape)

    @classmethod
    def from_torch(cls, sparse: Tensor, shape: tuple[int, int] | None = None) -> BsrWeight:
        """Take over a `torch.sparse_bsr` matrix. `shape` undoes the padding that `to_torch` added."""
        if sparse.layout != torch.sparse_bsr or sparse.ndim != 2:
            raise ValueError("expected a 2-D torch.sparse_bsr tensor; make one with .to_sparse_bsr(block)")
        indices = (sparse.crow_indices().int(), sparse.col_indices().int())
        weight = cls(
            *indices, sparse.values().detach().contiguous(), shape or (sparse.shape[0], sparse.shape[1])
        )
        weight.validate()
        return weight

    @property
    def block(self) -> int:
        return self.values.shape[-1]

    @property
    def grid(self) -> tuple[int, int]:
        """The number of block rows and of block columns."""
        return -(-self.shape[0] // self.block), -(-self.shape[1] // self.block)

    @property
    def sparsity(self) -> float:
        """The share of blocks that are not stored."""
        return 1 - len(self.values) / max(self.grid[0] * self.grid[1], 1)

    def row_indices(self) -> Tensor:
        """[blocks] int64: each block's row."""
        return torch.repeat_interleave(self.crow_indices.diff().long(), output_size=len(self.values))

    def to_dense(self) -> Tensor:
        """The [N, K] weight, contiguous, in the dtype of the values."""
        rows, columns = self.grid
        dense = self.values.new_zeros(rows, self.block, columns, self.block)
        dense[self.row_indices(), :, self.col_indices] = self.values
        return dense.flatten(2).flatten(0, 1)[: self.shape[0], : self.shape[1]].contiguous()

    def to_torch(self) -> Tensor:
        """A `torch.sparse_bsr` tensor over the same memory. torch needs its shape padded to whole blocks."""
        size = [count * self.block for count in self.grid]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse BSR tensor support is in beta")
            return torch.sparse_bsr_tensor(
                self.crow_indices, self.col_indices, self.values, size, check_invariants=False
            )

    def validate(self) -> None:
        """Raise `ValueError` unless the tensors are as the class describes. The kernels check nothing."""
        values, starts, columns = self.values, self.crow_indices, self.col_indices
        square = values.ndim == 3 and values.shape[1] == values.shape[2]
        if not (square and self.block in BLOCK_SIZES and values.dtype in _VALUE_DTYPES):
            raise ValueError(
                f"values must be square floating-point blocks of a size in {BLOCK_SIZES}, "
                f"not {values.dtype} {list(values.shape)}"
            )
        row_count, column_count = self.grid
        for name, indices, length in (
            ("crow_indices", starts, row_count + 1),
            ("col_indices", columns, len(values)),
        ):
            if indices.dtype != torch.int32 or indices.shape != (length,):
                raise ValueError(
                    f"{name} must be torch.int32 [{length}], not {indices.dtype} {list(indices.shape)}"
                )
        if starts[0] != 0 or starts[-1] != len(values) or (starts[1:] < starts[:-1]).any():
            raise ValueError(f"crow_indices must rise from 0 to the number of blocks, {len(values)}")
        if ((columns < 0) | (columns >= column_count)).any():
            raise ValueError(f"col_indices must lie between 0 and {column_count - 1}")
        rows = self.row_indices()
        if ((rows * column_count + columns).diff() <= 0).any():
            raise ValueError("col_indices must ascend within each block row, without repeats")
        below = values[:, self.shape[0] - (row_count - 1) * self.block :]
        beside = values[:, :, self.shape[1] - (column_count - 1) * self.block :]
        if below[rows == row_count - 1].any() or beside[columns == column_count - 1].any():
            raise ValueError(f"values must be zero outside the shape {list(self.shape)}")


def split_into_blocks(matrix: Tensor, block: int) -> Tensor:
    """[N, K] -> [block rows, block columns, block, block], padded with zeros. A view if nothing is padded."""
    if block not in BLOCK_SIZES:
        raise ValueError(f"the block size must be one of {BLOCK_SIZES}, not {block}")
    height, width = matrix.shape
    if height % block or width % block:
        matrix = functional.pad(matrix, (0, -width % block, 0, -height % block))
    return matrix.reshape(len(matrix) // block, block, matrix.shape[1] // block, block).transpose(1, 2)
