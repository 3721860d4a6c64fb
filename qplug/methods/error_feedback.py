"""Rounds a weight column by column, and has the columns that remain make up for each error.

This is the sweep of GPTQ (arXiv 2210.17323), which SparseGPT and SpQR share.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from qplug.errors import UsageError

# An error reaches the rest of its strip at once. It reaches the rest of its block, and then all later blocks,
# together with its neighbours' in one matrix product.
_STRIP = 16
_BLOCK = 128


def feed_errors_back(
    columns: Tensor, factor: Tensor, settle: Callable[[int, Tensor], Tensor], width: int = 1
) -> None:
    """Call `settle(first, pending)` for every `width` columns in order. The caller keeps what it decides.

    columns: FP32 [K, N], the transposed weight, in the order in which to round. It is overwritten.
    factor: [K, K], from `inverse_hessian_factor` of the Hessian in that order.
    settle: `pending` holds the columns from `first` up to the next multiple of 16, with all earlier errors
        fed in. It must leave them unchanged, and return the [width, N] values that replace the first ones.
    """
    if width < 1 or _STRIP % width or len(columns) % width:
        raise UsageError(f"width must divide both {_STRIP} and the {len(columns)} columns, and is {width}")
    for start in range(0, len(columns), _BLOCK):
        block = columns[start : start + _BLOCK]
        feedback = _feedback(factor[start : start + _BLOCK, start:], width)
        for strip in range(0, len(block), _STRIP):
            end = min(strip + _STRIP, len(block))
            for first in range(strip, end, width):
                last = first + width
                # Settled columns hold their errors from here on.
                errors = block[first:last].sub_(settle(start + first, block[first:end]))
                block[last:end].addmm_(feedback[first:last, last:end].T, errors, alpha=-1)
            block[end:].addmm_(feedback[strip:end, end : len(block)].T, block[strip:end], alpha=-1)
        columns[start + _BLOCK :].addmm_(feedback[:, len(block) :].T, block, alpha=-1)


def _feedback(rows: Tensor, width: int) -> Tensor:
    """[B, K'] rows of the factor, from their diagonal on -> each later column's share of each error."""
    steps = len(rows) // width
    diagonal = rows[:, : len(rows)].reshape(steps, width, steps, width).diagonal(dim1=0, dim2=2)
    by_step = rows.reshape(steps, width, -1)
    solved: Tensor = torch.linalg.solve_triangular(diagonal.permute(2, 0, 1), by_step, upper=True)
    return solved.flatten(0, 1)
