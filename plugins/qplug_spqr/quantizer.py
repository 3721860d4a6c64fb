"""The SpQR method (Dettmers et al., arXiv 2306.03078) for one weight matrix.

Columns go in order of falling activation energy, and each one's error is fed into those that follow. Weights
that would stretch their group's grid are left out when it is fitted. Without a Hessian there is neither
feedback nor reordering. Three things differ from the authors' implementation, and none changes the format:

- The 25 pairs of scale and zero-point codes around the nearest are tried, and the cheapest is kept.
- An outlier's entry is its weight less the dense value, to which readers add it. The original stores the
  whole weight, so its outliers decode slightly wrong.
- A group's range always includes 0, and channels that calibration never reached keep their weights.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import qplug
from qplug_kernels.spqr.packing import TILE, DenseCodes, Outliers, PackedWeight, pack, padded
from qplug_kernels.spqr.reference import decode_dense
from qplug_spqr.grids import Grids, choose_grids, encode
from qplug_spqr.options import SpqrOptions

# Without error feedback all groups are independent. This many at a time keep the search's tensors small.
_GROUPS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class _Encoded:
    """Transposed like the weight, [K, N]: uint8 codes, and the value of each outlier with zeros elsewhere.

    The grids' groups run down one strip of 16 columns after another.
    """

    codes: Tensor
    kept: Tensor
    grids: list[Grids]


def quantize_weight(weight: Tensor, hessian: Tensor | None, options: SpqrOptions) -> PackedWeight:
    """Pack a weight [N, K], given the Hessian [K, K] of its inputs or none. Neither is changed."""
    out_features, in_features = weight.shape
    columns, permutation = weight.detach().T.float(), None
    if hessian is None:
        price = options.threshold * float(columns.square().mean())
        encoded = _round(_pad(columns), price)
    else:
        order = hessian.diagonal().argsort(descending=True, stable=True)
        factor = qplug.inverse_hessian_factor(hessian[order][:, order], options.damping)
        # A common factor changes nothing, and this one keeps the costs within FP32's range.
        factor /= factor.diagonal().mean()
        columns = columns[order]
        price = options.threshold * float((columns.square().mean(1) / factor.diagonal().square()).mean())
        padding = torch.arange(in_features, padded(in_features), device=weight.device)
        permutation = torch.cat([order, padding])
        encoded = _sweep(_pad(columns), torch.block_diag(factor, torch.eye(len(padding)).to(factor)), price)
    dense = _dense_codes(encoded)
    outliers = residual_outliers(encoded.kept.T[:out_features], dense)
    return pack((out_features, in_features), dense, outliers, permutation, options.layout)


def _pad(columns: Tensor) -> Tensor:
    """A copy in whole tiles. The last row is repeated, since rows of zeros would stretch its tiles' grids."""
    in_features, out_features = columns.shape
    rows = torch.arange(padded(out_features), device=columns.device).clamp_(max=out_features - 1)
    return functional.pad(columns[:, rows], (0, 0, 0, padded(in_features) - in_features)).contiguous()


def _round(columns: Tensor, price: float) -> _Encoded:
    """Every weight to its nearest code, all being equally important. Overwrites `columns`."""
    codes, grids = torch.empty_like(columns, dtype=torch.uint8), []
    importance = columns.new_ones(TILE, 1)
    width = TILE * max(1, _GROUPS_AT_ONCE // columns.shape[1])
    for strips, strip_codes in zip(columns.split(width), codes.split(width), strict=True):
        by_strip = strips.unflatten(0, (-1, TILE))
        grid = choose_grids(by_strip.transpose(0, 1).flatten(1), importance, price)
        shape = (len(by_strip), 1, -1)
        nearest, errors = encode(by_strip, grid.scales.view(shape), grid.zeros.view(shape))
        strip_codes.copy_(nearest.flatten(0, 1))
        by_strip.masked_fill_(errors.square_() <= price, 0)
        grids.append(grid)
    return _Encoded(codes, columns, grids)


def _sweep(columns: Tensor, factor: Tensor, price: float) -> _Encoded:
    """Column by column, moving each one's error into those that follow. Overwrites `columns`."""
    encoded = _Encoded(torch.empty_like(columns, dtype=torch.uint8), torch.empty_like(columns), [])
    importance = factor.diagonal()[:, None].pow(-2)
    tolerances = (price / importance).sqrt()

    def settle(index: int, pending: Tensor) -> Tensor:
        if index % TILE == 0:
            encoded.grids.append(choose_grids(pending, importance[index : index + TILE], price))
        grid, column = encoded.grids[-1], pending[0]
        encoded.codes[index], error = encode(column, grid.scales, grid.zeros)
        is_outlier = error.abs() > tolerances[index]
        torch.mul(column, is_outlier, out=encoded.kept[index])
        return column - error.masked_fill_(is_outlier, 0)

    qplug.feed_errors_back(columns, factor, settle)
    return encoded


def _dense_codes(encoded: _Encoded) -> DenseCodes:
    strips = len(encoded.codes) // TILE

    def by_row(parts: list[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat(parts), 0, (strips, -1)).transpose(0, 1).contiguous()

    return DenseCodes(
        encoded.codes.T,
        by_row([grid.scale_codes for grid in encoded.grids]),
        by_row([grid.zero_codes for grid in encoded.grids]),
        by_row([grid.records for grid in encoded.grids]),
    )


def residual_outliers(kept: Tensor, dense: DenseCodes) -> Outliers:
    """The entries that make the non-zeros of `kept` [N, K] come out: readers add each to the dense value."""
    rows, columns = kept.nonzero(as_tuple=True)
    values = (kept[rows, columns] - decode_dense(dense)[rows, columns]).half()
    needed = values != 0
    return Outliers(rows[needed], columns[needed], values[needed])
