"""Sums up how far the compressed model has drifted from the float one, for each half of the data."""

from __future__ import annotations

import torch
from torch import Tensor

# Where most rows are further apart than this share of their size, they are not the same tokens', as when the
# models have pruned or routed their tokens differently.
_MAX_DISTANCE = 0.7
# A row's error, for the size of its input, counts up to this many times the median's.
_MAX_PULL = 3


def difference(wanted: Tensor, actual: Tensor) -> Tensor:
    """FP32 `wanted - actual`. Rows that are not finite are zero, and all are if the two do not match."""
    actual = actual.float()
    if wanted.shape != actual.shape:
        return torch.zeros_like(actual)
    errors = wanted.float() - actual
    distances = _sizes(errors) / _sizes(actual)
    return errors.masked_fill_(~(distances.isfinite() & (distances.nanmedian() < _MAX_DISTANCE)), 0)


def bounded(errors: Tensor, rows: Tensor) -> Tensor:
    """Shorten those of the FP32 errors [..., R, N] that would take far the largest moves for their rows.

    A sequence's first token can have a residual, and so an error, a hundred times the others'. To make up for
    that from a small input would ruin the layer for all other tokens.
    """
    pulls = _sizes(errors) / _sizes(rows)
    usual = pulls.where(pulls > 0, torch.nan).nanmedian(-2, keepdim=True).values
    return errors * (_MAX_PULL * usual / pulls).nan_to_num_(0).clamp_(max=1)


def _sizes(rows: Tensor) -> Tensor:
    sizes: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return sizes


def first_half(batch: int, batches: int) -> float:
    """The share of a batch's rows that is in the first half of the data.

    Neighbouring batches are often from one document, so halves that took turns would agree too easily.
    """
    return min(max(batches / 2 - batch, 0), 1)


class Drift:
    """The sums of outer products of a layer's input rows and the errors that go with them."""

    def __init__(self) -> None:
        self.sums: Tensor | None = None

    def add(self, rows: Tensor, errors: Tensor, share: float) -> None:
        """Take [..., K] and FP32 [..., N], of whose rows this share is in the first half."""
        rows, errors = rows.reshape(-1, rows.shape[-1]).float(), errors.reshape(-1, errors.shape[-1])
        if not len(rows):
            return
        errors = bounded(errors, rows)
        if self.sums is None:
            self.sums = rows.new_zeros(2, rows.shape[1], errors.shape[1])
        middle = round(share * len(rows))
        for half, span in zip(self.sums, (slice(middle), slice(middle, None)), strict=True):
            if len(rows[span]):
                half.addmm_(rows[span].T, errors[span])
