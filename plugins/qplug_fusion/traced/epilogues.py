"""Moves what follows a product into it, as far as its layer's runner agrees."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import nn

from qplug_fusion.traced.expressions import is_arithmetic
from qplug_fusion.traced.graph import Buffer, Call, Graph, Layout, Maker, Pieces, Product, View
from qplug_kernels.formulas.formula import VECTOR


def absorb_epilogues(graph: Graph, is_offered: Callable[[Product], bool]) -> None:
    uses, buffers = graph.uses(), list(graph.buffers())
    readers = Counter(each.maker.input for each in buffers if isinstance(each.maker, Product))
    for buffer in buffers:
        if isinstance(buffer.maker, Call):
            for product in _Matcher(buffer, uses).products(buffer.maker):
                # Linear layers that read one input gain more by running as one.
                is_alone = readers[product.input] == 1 or not isinstance(product.layer, nn.Linear)
                if is_alone and is_offered(product):
                    buffer.maker = product
                    break


class _Matcher:
    def __init__(self, result: Buffer, uses: Counter[Buffer]) -> None:
        self._result, self._uses = result, uses

    def products(self, call: Call) -> Iterator[Product]:
        """Each way for a product to compute the result, the best first."""
        if len(call.reads) == len(call.args) == 2 and not call.kwargs:
            combine = {"add": self._sum, "mul": self._geglu}.get(call.name)
            found = [combine(*pair) for pair in (call.reads, call.reads[::-1])] if combine else []
            # The wider a convolution's window, the more work there is to hide the loads of the addend.
            yield from sorted(filter(None, found), key=lambda each: -_taps(each.layer))
            return
        maker = self._maker(call.args[0]) if call.args and isinstance(call.args[0], View) else None
        if not isinstance(maker, Product):
            return
        # diffusers divides the output of every attention and resnet by a factor, which is nearly always 1.
        if call.name == "div" and call.args[1:] == (1,) and not call.kwargs:
            yield maker
        elif isinstance(maker.layer, nn.Conv2d) and call.name == "relu":
            yield replace(maker, relu=True)
        elif isinstance(maker.layer, nn.Conv2d) and type(call.function) is nn.BatchNorm2d and maker.is_bare:
            yield replace(maker, batch_norm=call.function)

    def _maker(self, view: View) -> Maker | None:
        """Of a buffer like the result, which nothing else reads."""
        is_own = view.is_whole and self._is_like_result(view) and self._uses[view.buffer] == 1
        return view.buffer.maker if is_own else None

    def _is_like_result(self, view: View) -> bool:
        return view.layout.same_order(self._result.layout) and view.buffer.dtype == self._result.dtype

    def _sum(self, term: View, other: View) -> Product | None:
        maker, addend = self._maker(term), self._as_addend(other)
        if isinstance(maker, Product) and isinstance(maker.layer, nn.Conv2d):
            addend = addend or self._as_shift(other)
            # A convolution with an addend writes channels last.
            can_add = self._result.layout.is_channels_last and not (maker.addend or maker.relu)
            return replace(maker, addend=addend) if addend and can_add else None
        if addend is None or not self._is_like_result(term) or self._uses[term.buffer] > 1:
            return None
        own = term.buffer.layout
        if (
            (product := _bare_linear(term.buffer.maker))
            and own.is_contiguous
            and term.layout.size == own.size
        ):
            # Both terms lie in memory as the layer's rows do, whatever shape the sum gives them.
            rows = addend if term.is_whole else View(addend.buffer, own.moved(addend.layout.offset))
            return replace(product, addend=rows, reshaped=not term.is_whole)
        if isinstance(maker, Call) and maker.name == "mul" and len(maker.reads) == 2:
            for scaled, factor in (maker.reads, maker.reads[::-1]):
                if (product := _bare_linear(self._maker(scaled))) and (gain := self._as_gain(factor)):
                    return replace(product, gain=gain, addend=addend)
        return None

    def _geglu(self, values: View, activated: View) -> Product | None:
        gelu, source = self._maker(activated), values.buffer
        product = _bare_linear(source.maker)
        if not (product and isinstance(gelu, Call) and gelu.name == "gelu" and self._uses[source] == 2):
            return None
        width, is_odd = divmod(source.layout.shape[-1], 2)
        first = source.layout.with_axis(-1, width, 1)
        are_halves = (values.layout, gelu.args[0]) == (first, View(source, first.moved(width))) and not is_odd
        is_exact = gelu.kwargs.get("approximate", "none") == "none"
        return replace(product, geglu=True) if are_halves and is_exact else None

    def _as_shift(self, view: View) -> View | None:
        """As a contiguous [B, N], if it has one value for each image and channel, like a time embedding."""
        spread = view.layout.broadcast(self._result.layout.shape)
        rows = Layout(spread.shape[:2], spread.strides[:2], spread.offset)
        is_dense = rows.is_contiguous and rows.is_aligned and not any(spread.strides[2:])
        return View(view.buffer, rows) if is_dense and view.buffer.dtype == self._result.dtype else None

    def _as_gain(self, view: View) -> View | None:
        """As [batch, N]."""
        spread = view.layout.broadcast(self._result.layout.shape)
        shape, strides = spread.shape, spread.strides
        if (
            len(shape) < 2
            or any(strides[1:-1])
            or strides[-1] != 1
            or view.buffer.dtype != self._result.dtype
        ):
            return None
        if strides[0] % VECTOR or spread.offset % VECTOR:
            return None
        return View(view.buffer, Layout((shape[0], shape[-1]), (strides[0], 1), spread.offset))

    def _as_addend(self, view: View) -> View | None:
        view = _rejoined(view) or view
        buffer = view.buffer
        # Arithmetic that only the sum reads, such as an adapter's scaling, is better left to a formula.
        is_temporary = isinstance(buffer.maker, Call) and is_arithmetic(buffer) and self._uses[buffer] == 1
        return view if self._is_like_result(view) and view.layout.is_aligned and not is_temporary else None


def _bare_linear(maker: Maker | None) -> Product | None:
    return (
        maker if isinstance(maker, Product) and isinstance(maker.layer, nn.Linear) and maker.is_bare else None
    )


def _taps(layer: nn.Module) -> int:
    return math.prod(layer.kernel_size) if isinstance(layer, nn.Conv2d) else 1


def _rejoined(view: View) -> View | None:
    """The buffer whose slices a concatenation only puts together again, as those of Flux's blocks do."""
    maker = view.buffer.maker
    if not (isinstance(maker, Pieces) and view.is_whole):
        return None
    starts = {(part.buffer, part.layout.offset - place.offset) for place, part in maker.pieces}
    if len(starts) != 1 or not all(part.layout.same_order(place) for place, part in maker.pieces):
        return None
    ((buffer, offset),) = starts
    return View(buffer, view.layout.moved(offset))
