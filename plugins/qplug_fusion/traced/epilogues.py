"""Moves what follows a product into it, as far as its layer's runner agrees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import nn

from qplug_fusion.traced.graph import Buffer, Call, Graph, Layout, Pieces, Product, View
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
        """Each way for a product to compute the result."""
        if call.name == "add" and len(call.reads) == len(call.args) == 2 and not call.kwargs:
            for term, other in (call.reads, call.reads[::-1]):
                if (addend := self._as_addend(other)) and (product := self._scaled_product(term)):
                    yield replace(product, addend=addend)
            return
        maker = self._maker(call.args[0]) if call.args and isinstance(call.args[0], View) else None
        if isinstance(maker, Product) and isinstance(maker.layer, nn.Conv2d):
            if call.name == "relu":
                yield replace(maker, relu=True)
            elif type(call.function) is nn.BatchNorm2d and maker.is_bare:
                yield replace(maker, batch_norm=call.function)

    def _maker(self, view: View) -> Call | Product | Pieces | None:
        """Of a buffer like the result, which nothing else reads."""
        is_own = view.is_whole and self._is_like_result(view) and self._uses[view.buffer] == 1
        maker = view.buffer.maker if is_own else None
        # diffusers divides the output of every attention by a factor, which is nearly always 1.
        if isinstance(maker, Call) and maker.name == "div" and maker.args[1:] == (1,) and not maker.kwargs:
            return self._maker(maker.args[0])
        return maker

    def _is_like_result(self, view: View) -> bool:
        return view.layout.same_order(self._result.layout) and view.buffer.dtype == self._result.dtype

    def _scaled_product(self, view: View) -> Product | None:
        maker = self._maker(view)
        if isinstance(maker, Call) and maker.name == "mul" and len(maker.reads) == 2:
            for term, other in (maker.reads, maker.reads[::-1]):
                product = self._maker(term)
                if isinstance(product, Product) and isinstance(product.layer, nn.Linear) and product.is_bare:
                    gain = self._as_gain(other)
                    return replace(product, gain=gain) if gain else None
        if not isinstance(maker, Product) or maker.addend or maker.relu:
            return None
        # A convolution with an addend writes channels last.
        layout = self._result.layout
        is_planar = isinstance(maker.layer, nn.Conv2d) and (layout.strides[1] != 1 or len(layout.shape) != 4)
        return None if is_planar else maker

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
        maker = view.buffer.maker
        # Arithmetic that only the sum reads, such as an adapter's scaling, is better left to a formula.
        is_temporary = isinstance(maker, Call) and maker.name and self._uses[view.buffer] == 1
        return (
            view if self._is_like_result(view) and not (view.layout.offset % VECTOR or is_temporary) else None
        )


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
