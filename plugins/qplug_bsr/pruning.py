"""Chooses the blocks that a layer keeps. Those are never changed."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.bsr.weight import split_into_blocks

# Block rows are ranked together while their interactions take no more than this many floats.
_INTERACTION_FLOATS = 1 << 25


def blocks_to_keep(weight: Tensor, block: int, sparsity: float, hessian: Tensor | None = None) -> Tensor:
    """A bool mask [block rows, block columns] for an [N, K] weight, false for the share `sparsity` of it.

    Blocks are ranked over the whole layer: by their norm, or given the [K, K] Hessian of the layer's inputs,
    by the error that their loss adds to its output. Only a sparsity of 1 takes a layer's last block.
    """
    blocks = split_into_blocks(weight, block)
    norms = torch.linalg.vector_norm(
        blocks, dim=(2, 3), dtype=torch.promote_types(weight.dtype, torch.float32)
    )
    order = norms.flatten().argsort(stable=True)
    if hessian is not None:
        # Equal costs, as of inputs that calibration never saw, stay in the order of their norms.
        order = order[_output_costs(blocks, hessian).flatten()[order].argsort(stable=True)]
    count = len(order) if sparsity == 1 else min(round(sparsity * len(order)), len(order) - 1)
    kept = torch.ones_like(norms, dtype=torch.bool)
    kept.view(-1)[order[:count]] = False
    return kept


def _output_costs(blocks: Tensor, hessian: Tensor) -> Tensor:
    """[block rows, block columns]: what each block adds to the squared error of the output when it goes."""
    _, columns, block, _ = blocks.shape
    padding = columns * block - len(hessian)
    hessian = functional.pad(hessian, (0, padding, 0, padding))

    def interactions(row: Tensor) -> Tensor:
        """[C, C], such that removing a set of this row's blocks costs the sum over that set, both ways."""
        weights = row.transpose(0, 1).flatten(1).float()
        products = (weights.T @ weights).mul_(hessian)
        return products.view(columns, block, -1).sum(1).view(columns, columns, block).sum(2)

    chunks = blocks.split(max(_INTERACTION_FLOATS // columns**2, 1))
    return torch.cat(
        [_remove_greedily(torch.stack([interactions(row) for row in chunk])) for chunk in chunks]
    )


def _remove_greedily(interactions: Tensor) -> Tensor:
    """[R, C, C] -> [R, C]. Each row loses its cheapest block, again and again.

    With correlated inputs the errors of a row's blocks add up or cancel, so a block's cost depends on which
    went before it. A cost is raised to that of the one before, so that any threshold respects the order.
    """
    rows = torch.arange(len(interactions), device=interactions.device)
    next_costs = interactions.diagonal(dim1=1, dim2=2).clone()
    costs = torch.empty_like(next_costs)
    highest = next_costs.new_zeros(len(rows))
    for _ in range(costs.shape[1]):
        cheapest, column = next_costs.min(1)
        costs[rows, column] = highest = torch.maximum(highest, cheapest)
        next_costs.add_(interactions[rows, column], alpha=2)
        next_costs[rows, column] = torch.inf
    return costs
