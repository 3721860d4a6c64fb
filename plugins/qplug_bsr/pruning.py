"""Chooses the blocks that a layer keeps. Those are never changed."""

from __future__ import annotations

import torch
from torch import Tensor

from qplug_kernels.bsr.weight import split_into_blocks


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
    """[block rows, block columns]: the squared error of the output, were each block the only one removed."""
    by_column = split_into_blocks(hessian, blocks.shape[-1]).diagonal().permute(2, 0, 1).contiguous()
    # A block row at a time, so that no FP32 copy of the whole weight is made.
    return torch.stack([(row.float() @ by_column).mul_(row).sum((1, 2)) for row in blocks])
