"""2:4 pruning that makes up for its errors, after SparseGPT (arXiv 2301.00774).

Groups of four input features are settled one after another, and the weights not yet settled absorb the error
of both the pruning and the INT8 rounding. Two things differ from the paper: the groups with the strongest
inputs go first, and each takes the best of its six patterns exactly, correlations within the group included.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

import qplug
from qplug_int8.pruning import largest_pairs, pad_to_groups
from qplug_kernels.int8.weights import MAX_CODE, MIN_PEAK

_DAMPING = 0.01
# A tie goes to the first pattern, which keeps the first two features.
_KEPT_PATTERNS = [[index in pair for index in range(4)] for pair in itertools.combinations(range(4), 2)]


def sparsegpt(weight: Tensor, hessian: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and mask that `store_rows` takes.

    `weight` is float32 [N, taps, C] and `hessian` is ordered by channel and then by tap, both unsmoothed.
    """
    _, taps, channels = weight.shape
    if input_scale is None:
        input_scale = weight.new_ones(channels)
    smoothed = pad_to_groups(weight / input_scale)
    scale = _scale_with_headroom(smoothed)

    # For each padded feature, its place in the Hessian and its factor, which is 0 for the padding.
    places = torch.arange(taps * channels, device=weight.device).view(channels, taps).T
    places = pad_to_groups(places).flatten()
    factors = pad_to_groups(input_scale).repeat(taps)
    strength = (hessian.diagonal()[places] * factors.square()).view(-1, 4).sum(1)
    groups = strength.argsort(descending=True, stable=True)
    order = (4 * groups[:, None] + torch.arange(4, device=weight.device)).flatten()
    places, factors = places[order], factors[order]
    ordered_hessian = hessian[places[:, None], places].mul_(factors[:, None]).mul_(factors)
    factor = qplug.inverse_hessian_factor(ordered_hessian, _DAMPING)
    del ordered_hessian

    codes, kept = _settle(smoothed.flatten(1).T[order].div_(scale).contiguous(), factor)
    back = order.argsort()
    return codes[back].T.reshape(smoothed.shape), scale, kept[back].T.reshape(smoothed.shape)


def _scale_with_headroom(weight: Tensor) -> Tensor:
    """Kept weights grow by what they take over from pruned ones, and the scale is fixed before that."""
    magnitude = weight.abs()
    pruned = magnitude.masked_fill(largest_pairs(weight), 0)
    peak = magnitude.amax((1, 2)) + 2 * pruned.amax((1, 2))
    return peak.clamp_(min=MIN_PEAK) / MAX_CODE


def _settle(weight: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes and the mask for a weight in units of one code, all [K, N]. Overwrites the weight."""
    features, outputs = weight.shape
    patterns = torch.tensor(_KEPT_PATTERNS, device=weight.device)
    losses, moves = _group_tables(factor, patterns)
    codes = torch.empty_like(weight, dtype=torch.int8)
    choices = torch.empty(features // 4, outputs, dtype=torch.int64, device=weight.device)

    def settle(first: int, pending: Tensor) -> Tensor:
        index, group = first // 4, pending[:4]
        choices[index] = choice = (losses[index] @ group).view(6, 2, -1).square_().sum(1).min(0).indices
        moved = (moves[index] @ group).view(6, 4, -1).gather(0, choice.expand(1, 4, -1))[0]
        codes[first : first + 4] = moved.round_().clamp_(-MAX_CODE, MAX_CODE)
        return moved

    qplug.feed_errors_back(weight, factor, settle, width=4)
    return codes, patterns[choices].transpose(1, 2).flatten(0, 1)


def _group_tables(factor: Tensor, patterns: Tensor) -> tuple[Tensor, Tensor]:
    """Two linear maps of each group's four weights.

    losses [G, 12, 4]: for each pattern, two numbers whose squares add up to the output error that it causes.
    moves [G, 24, 4]: for each pattern, the best weights that have zeros where it prunes.
    """
    blocks = factor.view(len(factor) // 4, 4, -1, 4).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    # Apple's GPUs have no FP64, and the tables are small.
    blocks, patterns = blocks.cpu().double(), patterns.cpu()
    identity = torch.eye(4, dtype=torch.float64, device="cpu")
    inverse_hessians = (blocks.mT @ blocks)[:, None]
    pruned = identity.expand(6, 4, 4)[~patterns].view(6, 2, 4)
    # The optimal brain surgeon's step, for two weights at once.
    roots = torch.linalg.cholesky(pruned @ inverse_hessians @ pruned.mT)
    losses = torch.linalg.solve_triangular(roots, pruned, upper=False)
    moves = (identity - inverse_hessians @ losses.mT @ losses) * patterns[:, :, None]
    return losses.flatten(1, 2).float().to(factor.device), moves.flatten(1, 2).float().to(factor.device)
