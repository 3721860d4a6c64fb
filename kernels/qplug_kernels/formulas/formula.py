"""A row's arithmetic as plain data, and where its operands lie.

A kernel goes over [outer, tokens] rows. A row is one or more segments side by side, and a segment is some
heads of equal width. A term has one value for each pair of neighbouring columns, and a segment has one term
for its even columns and one for its odd ones. So a rotary embedding, which mixes the two, is arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

VECTOR = 8
MAX_COLUMNS = 32768


@dataclass(frozen=True)
class Term:
    """`arguments` are the numbers of earlier terms, except for the first three operations.

    "even", "odd": that column of each pair of an operand, whose number is the argument.
    "constant": the constant of that number.
    "row_mean", "head_mean": the mean of two terms over the segment, or over each head.
    Any other is a function of formula.cuh and of reference.py, applied to each value.
    """

    operation: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Segment:
    heads: int
    head_width: int
    terms: tuple[Term, ...]
    even: int
    odd: int

    @property
    def width(self) -> int:
        return self.heads * self.head_width


@dataclass(frozen=True)
class Operand:
    """What a kernel is compiled to know of a tensor.

    pair_stride: elements from one pair to the next. With `whole_vectors` it is 2, and rows and heads begin at
        multiples of 8 elements. Otherwise only the "even" column is read, value by value.
    heads: whether they lie side by side, all in the same place, or apart by `Place.head`.
    """

    dtype: torch.dtype
    pair_stride: int
    whole_vectors: bool
    heads: Literal["ADJACENT", "REPEATED", "APART"]


@dataclass(frozen=True)
class Place:
    """Where a tensor's rows lie: an offset from its own first element, and three strides, all in elements."""

    offset: int
    outer: int
    token: int
    head: int


@dataclass(frozen=True)
class Rounding:
    """Rows become INT8 codes as `int8/weights.py` defines."""

    smooth: bool
    rotate: bool


@dataclass(frozen=True)
class Formula:
    """All that decides a kernel's code, which is the same for any number of rows.

    output: how the rows are stored as floats, if they are. `rounding` is set if they are stored as codes.
    """

    segments: tuple[Segment, ...]
    operands: tuple[Operand, ...]
    constant_count: int
    output: Operand | None
    rounding: Rounding | None

    @property
    def width(self) -> int:
        return sum(segment.width for segment in self.segments)


@dataclass(frozen=True)
class Rows:
    """One launch. Its rows are the `tokens` from `first_token` on, among the codes' `all_tokens`."""

    formula: Formula
    outer: int
    tokens: int
    places: tuple[Place, ...]
    constants: tuple[float, ...]
    output: Place | None
    first_token: int
    all_tokens: int


@dataclass(frozen=True)
class Codes:
    """int8 [..., width rounded up to 64] and a float32 scale for each row, to be made with this smoothing."""

    values: torch.Tensor
    scales: torch.Tensor
    input_scale: torch.Tensor | None
