"""Moves a weight so that, on the compressed model's inputs, it gives more nearly the float model's outputs.

Least squares would also fit what is chance in the data. So the move is worked out from each half of the data,
and is made only as far as the two halves agree.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

# Layers that are observed together each make up for the same error, and other text has other errors. Half of
# the best move still brings three quarters of its gain, and the next block takes up what is left.
_STEP = 0.5
# Agreement is judged over this many neighbouring directions, since one alone gives too few numbers.
_POOLED = 9


def aim_(columns: Tensor, drift: Tensor, order: Tensor, factor: Tensor) -> None:
    """Add the move to the transposed FP32 weight [..., K, N].

    drift: [..., 2, K, N], as in `Statistics`.
    factor: [..., K, K], from `inverse_hessian_factor` of the Hessian with its features in `order` [..., K].
    """
    whitening = torch.empty_like(factor).scatter_(-1, order[..., None, :].expand_as(factor), factor)
    # In these directions the inputs are uncorrelated, so that each has a move of its own.
    first, second = (whitening @ half for half in drift.unbind(-3))
    shared = 4 * torch.linalg.vecdot(first, second)
    move = first.add_(second)
    share = (_pooled(shared) / _pooled(torch.linalg.vecdot(move, move))).nan_to_num_(0, 0, 0).clamp_(0, 1)
    columns.add_(whitening.mul_(share[..., None]).mT @ move, alpha=_STEP)


def _pooled(energies: Tensor) -> Tensor:
    return functional.avg_pool1d(energies[..., None, :], _POOLED, 1, _POOLED // 2)[..., 0, :]
