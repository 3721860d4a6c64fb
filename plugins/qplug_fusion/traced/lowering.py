"""Chooses how a kernel walks over a tensor, and turns the expressions along that walk into its formulas."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch

from qplug_fusion.traced.expressions import (
    HEADS,
    OUTER,
    PAIRS,
    TOKENS,
    Expressions,
    Node,
    NotInlinedError,
    StraddleError,
    is_arithmetic,
)
from qplug_fusion.traced.graph import Buffer, Layout, View
from qplug_fusion.traced.indexing import follow
from qplug_kernels.formulas.formula import (
    MAX_COLUMNS,
    VECTOR,
    Formula,
    Operand,
    Place,
    Rounding,
    Rows,
    Segment,
    Term,
)

_WIDEST_HEAD = 256
# A launch takes 4 KB of parameters.
_MAX_OPERANDS = 64


@dataclass(frozen=True)
class Launch:
    rows: Rows
    operands: tuple[Buffer, ...]


def lower(
    view: View, stored: Collection[Buffer], *, floats: bool, rounding: Rounding | None = None
) -> list[Launch] | None:
    """Kernels that compute the view, one for each stretch of its tokens, or `None` if none can.

    floats: whether they write its buffer, all of which the view must then cover.
    rounding: how they write its rows as codes, if they do.
    """
    if not view.layout.size or (floats and view.buffer.dtype == torch.float64):
        return None
    plans = []
    for walk in _walks(view, stored, by_rows=rounding is not None):
        try:
            plans.append(
                _Lowering(view.buffer, stored, floats, rounding, walk.shape[TOKENS]).launches(walk, 0)
            )
        except NotInlinedError:
            continue
        if not _leftovers(plans[-1], stored):
            break
    return min(plans, key=lambda plan: len(_leftovers(plan, stored)), default=None)


def lower_heads(view: View, stored: Collection[Buffer]) -> list[Launch] | None:
    """Formulas that give a [B, H, L, D] to a kernel that walks over it in that shape, or `None`."""
    (batch, heads, tokens, width), (outer, head, token, channel) = view.layout.shape, view.layout.strides
    walk = Layout((batch, tokens, heads, width // 2), (outer, token, head, 2 * channel), view.layout.offset)
    try:
        return _Lowering(view.buffer, stored, False, None, tokens).launches(walk, 0)
    except NotInlinedError:
        return None


def _leftovers(plan: list[Launch], stored: Collection[Buffer]) -> set[Buffer]:
    """The arithmetic that would need kernels of its own."""
    return {each for launch in plan for each in launch.operands if is_arithmetic(each) and each not in stored}


def _walks(view: View, stored: Collection[Buffer], by_rows: bool) -> Iterator[Layout]:
    """Ways to visit the even columns. With `by_rows`, a kernel's rows are the view's own, in their order."""
    layout = view.layout
    if not by_rows:
        # In the order of memory, which puts the channels of a channels-last image last.
        axes = sorted(zip(layout.shape, layout.strides, strict=True), key=lambda axis: -axis[1])
        layout = Layout(tuple(size for size, _ in axes), tuple(stride for _, stride in axes))
    shape, dense = layout.shape, Layout.contiguous(layout.shape)
    if not shape or shape[-1] % VECTOR or shape[-1] > MAX_COLUMNS:
        return
    columns, walks = shape[-1], []
    if not by_rows and len(shape) == 4 and view.layout.strides[-1] == 1 and columns <= _WIDEST_HEAD:
        for tokens, heads in ((1, 2), (2, 1)):
            if shape[heads] * columns <= MAX_COLUMNS:
                strides = (dense.strides[0], dense.strides[tokens], dense.strides[heads], 2)
                walks.append(Layout((shape[0], shape[tokens], shape[heads], columns // 2), strides))
    outer = shape[0] if len(shape) > 2 else 1
    tokens = math.prod(shape[:-1]) // outer
    for width in sorted({columns, *_widths(view.buffer, stored)}, reverse=True):
        if width % VECTOR == 0 and columns % width == 0:
            walks.append(
                Layout((outer, tokens, columns // width, width // 2), (tokens * columns, columns, width, 2))
            )
    yield from filter(None, (follow(walk, dense, layout) for walk in walks))


def _widths(root: Buffer, stored: Collection[Buffer]) -> set[int]:
    """The last sizes in the arithmetic that leads to a buffer, one of which may be that of a head."""
    seen, waiting = {root}, [root]
    while waiting:
        maker = waiting.pop().maker
        found = {view.buffer for view in maker.reads} - seen if maker else set()
        waiting += [each for each in found if is_arithmetic(each) and each not in stored]
        seen |= found
    return {each.layout.shape[-1] for each in seen if each.layout.shape and each.layout.size}


@dataclass
class _Lowering:
    root: Buffer
    stored: Collection[Buffer]
    floats: bool
    rounding: Rounding | None
    all_tokens: int

    def launches(self, walk: Layout, first_token: int) -> list[Launch]:
        writer = _Writer()
        try:
            segments = tuple(self._segments(walk, writer))
        except StraddleError as straddle:
            before, after = _split(walk, straddle)
            return [*self.launches(before, first_token), *self.launches(after, first_token + straddle.count)]
        output, place = _describe(self.root, walk) if self.floats else (None, None)
        if (output and not output.whole_vectors) or not 0 < len(writer.operands) <= _MAX_OPERANDS:
            raise NotInlinedError
        buffers, operands, places = zip(*writer.operands, strict=True)
        formula = Formula(segments, operands, len(writer.constants), output, self.rounding)
        sizes = walk.shape[OUTER], walk.shape[TOKENS]
        rows = Rows(formula, *sizes, places, tuple(writer.constants), place, first_token, self.all_tokens)
        return [Launch(rows, buffers)]

    def _segments(self, walk: Layout, writer: _Writer) -> list[Segment]:
        expressions = Expressions(self.stored)
        build = expressions.computed if self.floats else expressions.value
        try:
            even, odd = build(self.root, walk), build(self.root, walk.moved(walk.strides[PAIRS] // 2))
        except StraddleError as straddle:
            if straddle.axis == TOKENS:
                raise
            return [segment for part in _split(walk, straddle) for segment in self._segments(part, writer)]
        return [writer.segment(walk, even, odd)]


def _split(walk: Layout, at: StraddleError) -> tuple[Layout, Layout]:
    size, stride = walk.shape[at.axis], walk.strides[at.axis]
    after = walk.with_axis(at.axis, size - at.count, stride).moved(at.count * stride)
    return walk.with_axis(at.axis, at.count, stride), after


@dataclass
class _Writer:
    """Numbers one kernel's operands, constants and terms."""

    operands: dict[tuple[Buffer, Operand, Place], int] = field(default_factory=dict)
    constants: list[float] = field(default_factory=list)

    def segment(self, walk: Layout, even: Node, odd: Node) -> Segment:
        numbers: dict[Node, int] = {}
        terms: list[Term] = []

        def number(node: Node) -> int:
            if node not in numbers:
                if node.operation == "load":
                    term = self._load(*node.arguments)
                elif node.operation == "constant":
                    term = Term("constant", (len(self.constants),))
                    self.constants.append(float(node.arguments[0]))
                else:
                    term = Term(node.operation, tuple(map(number, node.arguments)))
                numbers[node] = len(terms)
                terms.append(term)
            return numbers[node]

        results = number(even), number(odd)
        return Segment(walk.shape[HEADS], 2 * walk.shape[PAIRS], tuple(terms), *results)

    def _load(self, buffer: Buffer, walk: Layout) -> Term:
        is_odd = _describe(buffer, walk.moved(-1))[0].whole_vectors
        key = (buffer, *_describe(buffer, walk.moved(-is_odd)))
        return Term("odd" if is_odd else "even", (self.operands.setdefault(key, len(self.operands)),))


def _describe(buffer: Buffer, walk: Layout) -> tuple[Operand, Place]:
    *strides, pair_stride = walk.strides
    whole_vectors = pair_stride == 2 and not any(each % VECTOR for each in (walk.offset, *strides))
    heads: Literal["ADJACENT", "REPEATED", "APART"] = "APART" if strides[HEADS] else "REPEATED"
    if walk.shape[HEADS] == 1 or strides[HEADS] == walk.shape[PAIRS] * pair_stride:
        heads = "ADJACENT"
    place = Place(walk.offset - buffer.layout.offset, *strides)
    return Operand(buffer.dtype, pair_stride, whole_vectors, heads), place
