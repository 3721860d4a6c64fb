"""The arithmetic that gives a buffer's values along a walk, as far back as one kernel can compute it.

Casts between floats vanish, since a kernel computes in FP32 throughout.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from qplug_fusion.traced.graph import Buffer, Call, Layout, Pieces, View
from qplug_fusion.traced.indexing import follow
from qplug_kernels.formulas.formula import VECTOR

OUTER, TOKENS, HEADS, PAIRS = range(4)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HEAD_WIDTHS = tuple(VECTOR * 2**power for power in range(6))
_NORMS = ("native_layer_norm", "_fused_rms_norm")


@dataclass(frozen=True, eq=False)
class Node:
    """An operation of `formula.Term` on other nodes, a "load" of a buffer along a walk, or a "constant"."""

    operation: str
    arguments: tuple[Any, ...]


class NotInlinedError(Exception):
    """This buffer's values cannot be computed along this walk."""


class StraddleError(Exception):
    """The walk passes from one piece of a buffer into another, after `count` steps along `axis`."""

    def __init__(self, axis: int, count: int) -> None:
        self.axis, self.count = axis, count


Make = Callable[..., Node]
# By operator, with its own parameters. `make(operation, *nodes or numbers)` gives a node.
ELEMENTWISE_RULES: dict[str, Callable[..., Node | None]] = {
    **{name: lambda make, x, _name=name: make(_name, x) for name in ("neg", "rsqrt", "sqrt", "tanh", "erf")},
    **{name: lambda make, x, _name=name: make(_name, x) for name in ("sigmoid", "silu")},
    **dict.fromkeys(("clone", "_to_copy"), lambda make, x, **_: x),
    "add": lambda make, x, y, alpha=1: make("add", x, y if alpha == 1 else make("mul", y, alpha)),
    "sub": lambda make, x, y, alpha=1: make("sub", x, y if alpha == 1 else make("mul", y, alpha)),
    "rsub": lambda make, x, y, alpha=1: make("sub", y, x if alpha == 1 else make("mul", x, alpha)),
    "mul": lambda make, x, y: make("mul", x, y),
    "div": lambda make, x, y, rounding_mode=None: None if rounding_mode else make("div", x, y),
    "addcmul": lambda make, x, y, z, value=1: make("add", x, make("mul", y, z)) if value == 1 else None,
    "pow": lambda make, x, power: (
        functools.reduce(functools.partial(make, "mul"), [x] * int(power)) if power in (2, 3) else None
    ),
    "relu": lambda make, x: make("maximum", x, 0),
    "gelu": lambda make, x, approximate="none": make("gelu" if approximate == "none" else "gelu_tanh", x),
    "clamp": lambda make, x, min=None, max=None: make(
        "minimum", make("maximum", x, -torch.inf if min is None else min), torch.inf if max is None else max
    ),
}


def is_arithmetic(buffer: Buffer) -> bool:
    """Whether a formula may be able to compute it."""
    maker = buffer.maker
    is_known = (
        isinstance(maker, Call) and buffer.index == 0 and maker.name in (*ELEMENTWISE_RULES, "mean", *_NORMS)
    )
    if maker is None or not (is_known or isinstance(maker, Pieces)) or buffer.layout.size == 0:
        return False
    return all(each.dtype in FLOATS for each in (buffer, *(view.buffer for view in maker.reads)))


def is_elementwise(buffer: Buffer) -> bool:
    return isinstance(buffer.maker, Call) and buffer.maker.name in ELEMENTWISE_RULES


class Expressions:
    """Builds the nodes of one kernel, each only once. The `stored` buffers are loaded and never computed."""

    def __init__(self, stored: Collection[Buffer]) -> None:
        self._stored = stored
        self._node = functools.cache(Node)
        self._values: dict[tuple[Buffer, Layout], Node] = {}

    def value(self, buffer: Buffer, walk: Layout) -> Node:
        """Computed if it can be, and else loaded."""
        if (buffer, walk) not in self._values:
            try:
                if buffer in self._stored or not is_arithmetic(buffer):
                    raise NotInlinedError
                node = self.computed(buffer, walk)
            except NotInlinedError:
                # Reading across a tensor's rows, a kernel would be slower than torch's own.
                if walk.strides[PAIRS] > 2 or buffer.dtype not in FLOATS:
                    raise
                node = self._node("load", (buffer, walk))
            self._values[buffer, walk] = node
        return self._values[buffer, walk]

    def computed(self, buffer: Buffer, walk: Layout) -> Node:
        maker = buffer.maker
        if isinstance(maker, Pieces):
            return self._piece(maker, walk)
        assert isinstance(maker, Call)

        def read(argument: Any) -> Any:
            if not isinstance(argument, View):
                return argument
            return self.value(argument.buffer, _followed(walk, buffer.layout, argument.layout))

        if maker.name == "mean":
            return self._mean(buffer, walk, *maker.args)
        if maker.name in _NORMS:
            return self._norm(buffer, walk, maker, read)
        kwargs = {name: read(argument) for name, argument in maker.kwargs.items()}
        if (node := ELEMENTWISE_RULES[maker.name](self._make, *map(read, maker.args), **kwargs)) is None:
            raise NotInlinedError
        return node

    def _make(self, operation: str, *arguments: Node | float) -> Node:
        nodes = (each if isinstance(each, Node) else self._node("constant", (each,)) for each in arguments)
        return self._node(operation, tuple(nodes))

    def _piece(self, maker: Pieces, walk: Layout) -> Node:
        def holding(part: Layout) -> tuple[Buffer, Layout] | None:
            for place, view in maker.pieces:
                if inner := follow(part, place, view.layout.broadcast(place.shape)):
                    return view.buffer, inner
            return None

        def steps_within_a_piece(axis: int) -> int:
            counts = range(1, walk.shape[axis] + 1)
            return bisect.bisect_left(
                counts, True, key=lambda count: not holding(walk.with_axis(axis, count, walk.strides[axis]))
            )

        if found := holding(walk):
            return self.value(*found)
        if count := steps_within_a_piece(TOKENS):
            raise StraddleError(TOKENS, count)
        if (count := steps_within_a_piece(PAIRS)) and walk.shape[HEADS] == 1 and count % 32 == 0:
            raise StraddleError(PAIRS, count)
        raise NotInlinedError

    def _mean(self, buffer: Buffer, walk: Layout, x: View, axes: Any = None, keepdim: bool = False) -> Node:
        if not keepdim or axes not in ([-1], [len(x.layout.shape) - 1]):
            raise NotInlinedError
        return self._make(*self._row(buffer, walk, x))

    def _norm(self, buffer: Buffer, walk: Layout, call: Call, read: Callable[[Any], Any]) -> Node:
        make, is_centred = self._make, call.name == "native_layer_norm"
        x, shape, weight, *rest = call.args
        bias, epsilon = rest if is_centred else (None, *rest)
        if len(shape) != 1 or epsilon is None:
            raise NotInlinedError
        mean, even, odd = self._row(buffer, walk, x)
        value: Node = read(x)
        if is_centred:
            even, odd, value = (make("sub", each, make(mean, even, odd)) for each in (even, odd, value))
        variance = make(mean, make("mul", even, even), make("mul", odd, odd))
        value = make("mul", value, make("rsqrt", make("add", variance, epsilon)))
        value = value if weight is None else make("mul", value, read(weight))
        return value if bias is None else make("add", value, read(bias))

    def _row(self, buffer: Buffer, walk: Layout, x: View) -> tuple[str, Node, Node]:
        """The operation that averages over the last axis of `x`, and the even and odd values along it."""
        width, stride = x.layout.shape[-1], x.layout.strides[-1]
        start = _followed(walk, buffer.layout, x.layout.with_axis(-1, 1, 0))
        heads, head_width = walk.shape[HEADS], 2 * walk.shape[PAIRS]
        row = start.with_axis(PAIRS, walk.shape[PAIRS], 2 * stride)
        if width == heads * head_width and not any(start.strides[HEADS:]):
            mean, row = "row_mean", row.with_axis(HEADS, heads, head_width * stride if heads > 1 else 0)
        elif width == head_width and width in _HEAD_WIDTHS and not start.strides[PAIRS]:
            mean = "head_mean"
        else:
            raise NotInlinedError
        return mean, self.value(x.buffer, row), self.value(x.buffer, row.moved(stride))


def _followed(walk: Layout, within: Layout, operand: Layout) -> Layout:
    if (inner := follow(walk, within, operand.broadcast(within.shape))) is None:
        raise NotInlinedError
    return inner
