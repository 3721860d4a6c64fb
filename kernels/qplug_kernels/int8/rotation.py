"""The block Hadamard rotation, which spreads a large input feature evenly over the 64 of its block.

The matrix is Sylvester's with some rows negated, so that every row and column sums to +-1. Sylvester's own
has a column of ones, which would gather inputs of one sign, such as those after a GELU, into a new outlier.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.int8.weights import K_ALIGNMENT as BLOCK


def rotate(values: Tensor) -> Tensor:
    """float32 [..., K] to [..., K rounded up to 64]. Products of rows stay as they were."""
    if missing := -values.shape[-1] % BLOCK:
        values = functional.pad(values, (0, missing))
    return (values.reshape(-1, BLOCK) @ _matrix(values.device)).view(values.shape)


def rotate_rows(values: Tensor) -> Tensor:
    """`rotate` from a contiguous [..., K] to a matrix, in the fewest calls."""
    features = values.shape[-1]
    if features % BLOCK:
        return rotate(values.view(-1, features))
    return torch.mm(values.view(-1, BLOCK), _matrix(values.device)).view(-1, features)


def rotate_channels(images: Tensor) -> Tensor:
    """`rotate` along the channels of a contiguous float32 [B, C, H, W]."""
    if missing := -images.shape[1] % BLOCK:
        images = functional.pad(images, (0, 0, 0, 0, 0, missing))
    blocks = images.reshape(-1, BLOCK, images.shape[2] * images.shape[3])
    return torch.bmm(_matrix(images.device).T.expand(len(blocks), -1, -1), blocks).view(images.shape)


def unrotate(values: Tensor, features: int) -> Tensor:
    """The inverse, to float32 [..., features]."""
    return (values.reshape(-1, BLOCK) @ _matrix(values.device).T).view(values.shape)[..., :features]


@functools.cache
@torch.inference_mode(False)
def _matrix(device: torch.device) -> Tensor:
    """Entry [i, j] is +-1/8: negative if i0 i1 + i2 i3 + i4 i5 plus the bits that i and j share is odd."""
    four = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [-1, 1, 1, -1]], device=device)
    return torch.kron(torch.kron(four, four), four).float() / 8
