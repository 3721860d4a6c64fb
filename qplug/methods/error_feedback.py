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

    For stacked experts, all of these tensors have one more axis in front.
    """
    count = columns.shape[-2]
    if width < 1 or _STRIP % width or count % width:
        raise UsageError(f"width must divide both {_STRIP} and the {count} columns, and is {width}")
    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        rest = columns[..., start:, :]
        shares = _shares(factor[..., start : start + size, start:], width).mT
        for strip in range(0, size, _STRIP):
            end = min(strip + _STRIP, size)
            for first in range(strip, end, width):
                # Settled columns hold their errors from here on.
                rest[..., first : first + width, :].sub_(settle(start + first, rest[..., first:end, :]))
                _feed(rest, shares, first, first + width, end)
            _feed(rest, shares, strip, end, size)
        _feed(rest, shares, 0, size, count)


def _feed(columns: Tensor, shares: Tensor, first: int, last: int, end: int) -> None:
    """Move the errors that the columns from `first` to `last` hold onto those from there to `end`."""
    add_product = Tensor.addmm_ if columns.ndim == 2 else Tensor.baddbmm_
    errors = columns[..., first:last, :]
    add_product(columns[..., last:end, :], shares[..., last:end, first:last], errors, alpha=-1)


def _shares(rows: Tensor, width: int) -> Tensor:
    """Each later column's share of each error, from the factor's rows [..., B, K'] from their diagonal on."""
    by_step = rows.unflatten(-2, (-1, width))
    squares = by_step[..., : rows.shape[-2]].unflatten(-1, (-1, width))
    diagonal = squares.diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    solved: Tensor = torch.linalg.solve_triangular(diagonal, by_step, upper=True)
    return solved.flatten(-3, -2)
