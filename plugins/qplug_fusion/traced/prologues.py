"""Moves the norm before a product into the pass that rounds its input, as far as its runner agrees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from qplug_fusion.traced.expressions import is_arithmetic
from qplug_fusion.traced.graph import Buffer, Call, Graph, GroupNorm, Product


def absorb_prologues(graph: Graph, is_offered: Callable[[Product], bool]) -> None:
    uses, buffers = graph.uses(), list(graph.buffers())
    readers = Counter(each.maker.input for each in buffers if isinstance(each.maker, Product))
    for buffer in buffers:
        maker = buffer.maker
        if isinstance(maker, Call) and maker.name == "silu":
            source = maker.args[0].buffer
            is_own = maker.args[0].is_whole and uses[source] == 1 and source.layout.same_order(buffer.layout)
            if is_own and isinstance(source.maker, GroupNorm) and not source.maker.silu:
                buffer.maker = replace(source.maker, silu=True)
        elif isinstance(maker, Product) and maker.input.is_whole:
            # A norm that something else reads too must be stored in any case.
            is_own = uses[maker.input.buffer] == readers[maker.input]
            if is_own and (product := _with_norm(maker, maker.input.buffer)) and is_offered(product):
                buffer.maker = product


def _with_norm(product: Product, normalized: Buffer) -> Product | None:
    maker = normalized.maker
    if isinstance(product.layer, nn.Conv2d):
        if not isinstance(maker, GroupNorm):
            return None
        return replace(product, input=maker.input, norm=maker.module, silu=maker.silu)
    if not (isinstance(maker, Call) and maker.layer_norm and normalized.index == 0):
        return None
    x = maker.args[0]
    # A formula does better where it also takes on a copy, or the arithmetic before the norm.
    is_ready = x.layout.is_contiguous and x.layout.is_aligned and not is_arithmetic(x.buffer)
    return replace(product, input=x, norm=maker.layer_norm) if is_ready else None
