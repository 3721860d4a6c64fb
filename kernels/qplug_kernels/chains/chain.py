"""A run of small tensor operations as plain data.

Where a formula streams many rows, a chain saves launches. It takes any strides, picks and gathers as routers
do, and rounds each value to its dtype as torch would. A value is computed wherever it is read, except for the
STAGED ones, of which each block of the kernel keeps an equal share in shared memory.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy
import torch

# A block computes up to this many elements of a value.
MAX_SHARE = 16384
MAX_STAGED_FLOATS = 8192
MAX_VALUES = 128
# Ranking takes as many steps as a row is long.
MAX_RANKED = 1024
STAGED = ("sum", "amax", "stage", "rank")


@dataclass(frozen=True)
class Read:
    """A view, in elements, of the value with this number."""

    value: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Value:
    """A tensor with no gaps, whose arguments have its shape unless the operation says otherwise.

    "input": the next of the tensors that the kernel is given. It has no shape.
    "sum", "amax": of the argument along its last axis, which has one element in the value.
    "stage": the argument, kept in shared memory.
    "rank": the places of the largest elements along the argument's last axis, in falling order.
    "gather": the first argument at the places that the second gives along the last axis.
    "scatter": the first argument, with the third, a number, at the places that the second gives.
    "cat": the arguments joined along `axis`.
    Any other is a function of chain.cu and of reference.py, applied to each element.
    """

    operation: str
    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    arguments: tuple[Read | float, ...] = ()
    axis: int = -1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reads(self) -> list[Read]:
        return [each for each in self.arguments if isinstance(each, Read)]


@dataclass(frozen=True)
class Chain:
    """`outputs` has the numbers of the values that are stored."""

    values: tuple[Value, ...]
    outputs: tuple[int, ...]
    blocks: int


@functools.lru_cache(maxsize=4096)
def local_block_counts(value: Value, read: Read, size: int, counts: frozenset[int]) -> frozenset[int]:
    """Give those of the counts with which each block's share of the value reads only its share of `size`."""
    strides, offset = value.strides, 0
    if value.operation == "cat":
        before = value.reads[: value.reads.index(read)]
        offset = sum(each.shape[value.axis] for each in before) * strides[value.axis]
        if value.reads.count(read) > 1:
            return counts & {1}
    elif read.shape != value.shape or value.operation in ("rank", "gather", "scatter"):
        # Any element of a row may read any of the argument's row, so both ends of the row must be local.
        strides = (*strides[:-1], 0)
        offset = numpy.array([[0], [(value.shape[-1] - 1) * value.strides[-1]]])  # type: ignore[assignment]
    own, other = _offsets(read.shape, strides) + offset, _offsets(read.shape, read.strides) + read.offset
    return frozenset(
        count
        for count in counts
        if value.size % count == size % count == 0
        and (own // (value.size // count) == other // (size // count)).all()
    )


def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> numpy.ndarray:
    offsets = numpy.zeros(1, numpy.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = (offsets[:, None] + numpy.arange(size) * stride).ravel()
    return offsets
