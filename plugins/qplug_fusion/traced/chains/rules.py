"""Says how torch's operators become the values of a chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qplug_fusion.traced.chains.pending import DoesNotFitError, Pending
from qplug_fusion.traced.expressions import ELEMENTWISE_RULES
from qplug_fusion.traced.graph import Layout
from qplug_kernels.chains.chain import MAX_RANKED, Read, Value

# A scatter compares each element with all of its row's places.
_MAX_SCATTERED = 16

Argument = Read | float


class Builder:
    """Adds the values of one operator, whose first result is like `like`. Its steps work in FP32."""

    def __init__(self, pending: Pending, like: Tensor) -> None:
        self._pending, self.layout = pending, Layout.of(like)

    def __call__(self, operation: str, *arguments: Argument) -> Read:
        """Apply a function to each element."""
        return self.value(operation, self.layout, [_broadcast(each, self.layout.shape) for each in arguments])

    def value(self, operation: str, layout: Layout, arguments: Sequence[Argument], axis: int = -1) -> Read:
        dtype = torch.int64 if operation == "rank" else torch.float32
        return self._pending.add(
            Value(operation, dtype, layout.shape, layout.strides, tuple(arguments), axis)
        )

    def along_rows(self, operation: str, x: Read, count: int = 1) -> Read:
        """Stage `count` elements for each row of `x`."""
        return self.value(operation, Layout.contiguous((*x.shape[:-1], count)), [x])

    def result(self, argument: Argument, like: Tensor) -> Read:
        """Give a value of its own that has the layout and the dtype of the tensor."""
        layout = Layout.of(like)
        arguments = (_broadcast(argument, layout.shape),)
        return self._pending.add(Value("copy", like.dtype, layout.shape, layout.strides, arguments))


def _broadcast(argument: Argument, shape: tuple[int, ...]) -> Argument:
    if not isinstance(argument, Read):
        return float(argument)
    layout = Layout(argument.shape, argument.strides).broadcast(shape)
    return replace(argument, shape=layout.shape, strides=layout.strides)


def _require(condition: object) -> None:
    if not condition:
        raise DoesNotFitError


def _require_last(x: Read, axis: Any) -> None:
    _require(x.shape and axis in (-1, len(x.shape) - 1, [-1], [len(x.shape) - 1]))


def _sum(make: Builder, x: Read, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Read:
    _require_last(x, axes)
    _require(dtype in (None, torch.float32))
    total = make.along_rows("sum", x)
    return total if keepdim else replace(total, shape=total.shape[:-1], strides=total.strides[:-1])


def _mean(make: Builder, x: Read, *args: Any, **kwargs: Any) -> Read:
    return make("div", _sum(make, x, *args, **kwargs), x.shape[-1])


def _softmax(make: Builder, x: Read, axis: int, half_to_float: bool) -> Read:
    _require_last(x, axis)
    powers = make("exp", make("sub", x, make.along_rows("amax", x)))
    return make("div", powers, make.along_rows("sum", powers))


def _topk(
    make: Builder, x: Read, count: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Read, Read]:
    _require_last(x, axis)
    _require(largest and x.shape[-1] <= MAX_RANKED)
    staged = make.along_rows("stage", x, x.shape[-1])
    places = make.along_rows("rank", staged, count)
    return make.value("gather", make.layout, [staged, places]), places


def _gather(make: Builder, x: Read, axis: int, places: Read) -> Read:
    _require_last(x, axis)
    _require(x.shape[:-1] == places.shape[:-1])
    return make.value("gather", make.layout, [x, places])


def _scatter(make: Builder, x: Read, axis: int, places: Read, number: Argument) -> Read:
    _require_last(x, axis)
    _require(x.shape[:-1] == places.shape[:-1] and places.shape[-1] <= _MAX_SCATTERED)
    _require(not isinstance(number, Read))
    return make.value("scatter", make.layout, [x, places, _broadcast(number, ())])


def _cat(make: Builder, parts: Sequence[Read], axis: int = 0) -> Read:
    return make.value("cat", make.layout, parts, axis % len(make.layout.shape))


def _stack(make: Builder, parts: Sequence[Read], axis: int = 0) -> Read:
    axis %= len(make.layout.shape)

    def widened(part: Read) -> Read:
        shape, strides = ((*each[:axis], 1, *each[axis:]) for each in (part.shape, part.strides))
        return replace(part, shape=shape, strides=strides)

    return _cat(make, list(map(widened, parts)), axis)


# By operator, with its own parameters. A rule gives its results, or `None` for parameters that it refuses.
RULES: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE_RULES,
    "exp": lambda make, x: make("exp", x),
    "softplus": lambda make, x, beta=1, limit=20: make("softplus", x) if (beta, limit) == (1, 20) else None,
    "logical_not": lambda make, x: make("logical_not", x),
    "where": lambda make, condition, x, y: make("where", condition, x, y),
    "masked_fill": lambda make, x, mask, number: make("where", mask, number, x),
    "zeros_like": lambda make, x, **_: 0.0,
    "sum": _sum,
    "mean": _mean,
    "_softmax": _softmax,
    "topk": _topk,
    "gather": _gather,
    "scatter": _scatter,
    "cat": _cat,
    "stack": _stack,
}
# `~` is a logical negation only for truth values, which are all that a chain does it to.
RULES["bitwise_not"] = RULES["logical_not"]
