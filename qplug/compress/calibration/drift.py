"""Sums up how far the compressed model has drifted from the float one, for each half of the data."""

from __future__ import annotations

import torch
from torch import Tensor

# Rows further apart than this share of their energy are not the same token's, as where the models have pruned
# or routed their tokens differently.
_MAX_DISTANCE = 0.5


def difference(wanted: Tensor, actual: Tensor) -> Tensor:
    """FP32 `wanted - actual`, with zeros in the rows that do not belong together or are not finite."""
    actual = actual.float()
    if wanted.shape != actual.shape:
        return torch.zeros_like(actual)
    errors = wanted.float() - actual
    distance, energy = (
        torch.linalg.vector_norm(each, dim=-1, keepdim=True).square() for each in (errors, actual)
    )
    return errors.masked_fill_(~(distance < _MAX_DISTANCE * energy), 0)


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
        if self.sums is None:
            self.sums = rows.new_zeros(2, rows.shape[1], errors.shape[1])
        middle = round(share * len(rows))
        for half, span in zip(self.sums, (slice(middle), slice(middle, None)), strict=True):
            if len(rows[span]):
                half.addmm_(rows[span].T, errors[span])
