"""Block-sparse weights with awkward patterns, and small whole numbers whose sums are exact in any order."""

import torch

from qplug_kernels.bsr.weight import BsrWeight

PATTERNS = ("random", "full", "empty", "diagonal", "uneven", "last block")


def block_mask(pattern, rows, columns):
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    return {
        "random": torch.rand(rows, columns) < 0.3,
        "full": row >= 0,
        "empty": row < 0,
        "diagonal": row == column,
        # A few full rows side by side, then empty rows and short ones.
        "uneven": (row < rows // 4) | ((row % 2 == 0) & (column == row % columns)),
        "last block": (row == rows - 1) & (column == columns - 1),
    }[pattern]


def whole_numbers(*shape, dtype=torch.float32, device="cpu"):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def patterned_weight(pattern, shape, block, dtype=torch.float32, device="cpu"):
    """The packed weight, and the dense one that it should stand for."""
    mask = block_mask(pattern, -(-shape[0] // block), -(-shape[1] // block)).to(device)
    kept = mask.repeat_interleave(block, 0).repeat_interleave(block, 1)[: shape[0], : shape[1]]
    dense = whole_numbers(*shape, dtype=dtype, device=device) * kept
    return BsrWeight.from_dense(dense, block), dense
