"""Turns a graph into steps: one for each product, for each run of arithmetic, and for whatever is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qplug_fusion.traced.attention import attention_step, takes_formulas
from qplug_fusion.traced.epilogues import absorb_epilogues
from qplug_fusion.traced.expressions import is_arithmetic, is_elementwise
from qplug_fusion.traced.graph import Buffer, Call, Graph, GroupNorm, Pieces, Product, View
from qplug_fusion.traced.images import keep_channels_last
from qplug_fusion.traced.lowering import lower
from qplug_fusion.traced.prologues import absorb_prologues
from qplug_fusion.traced.steps import (
    CallStep,
    CopyStep,
    FormulaStep,
    GroupNormStep,
    ProductStep,
    Step,
    is_laid_out,
    offer,
    resolve,
    rounding_of,
)

# More would only lengthen the product's parameters.
_MAX_LAYERS = 4


class Program:
    """Stands for a recorded call. It takes tensors like those that the recorder was given."""

    def __init__(self, graph: Graph, like: Tensor, returns_channels_last: bool) -> None:
        keep_channels_last(graph, like, returns_channels_last)
        for absorb in (absorb_epilogues, absorb_prologues):
            absorb(graph, lambda each: offer([each], like) is not None)
        self._graph = graph
        self.steps = _Scheduler(graph, like).steps
        last_reader = {buffer: step for step in self.steps for buffer in step.reads}
        for view in graph.returned:
            last_reader.pop(view.buffer, None)
        self._spent = [
            [each for each, reader in last_reader.items() if reader is step] for step in self.steps
        ]

    def __call__(self, given: Sequence[Tensor], like: Tensor) -> Any:
        tensors = {buffer: given[place] for buffer, place in self._graph.sources.items()}
        for step, spent in zip(self.steps, self._spent, strict=True):
            step(tensors, like)
            for buffer in spent:
                del tensors[buffer]
        return pytree.tree_unflatten(resolve(self._graph.outputs, tensors), self._graph.structure)


class _Scheduler:
    """Makes each buffer when it is first needed, so that arithmetic waits for the kernel that reads it."""

    def __init__(self, graph: Graph, like: Tensor) -> None:
        self.steps: list[Step] = []
        self._like = like
        self._made = set(graph.sources)
        self._readers: dict[View, dict[Buffer, Product]] = defaultdict(dict)
        # What must lie in memory, whichever formulas read it too.
        self._stored = {view.buffer for view in graph.returned}
        for buffer in graph.buffers():
            maker = buffer.maker
            if isinstance(maker, Product):
                self._readers[maker.input][buffer] = maker
                self._stored |= {view.buffer for view in maker.reads[self._offers_codes([maker]) :]}
            elif maker and not (is_arithmetic(buffer) or takes_formulas(maker)):
                self._stored |= {view.buffer for view in maker.reads}
        for view in graph.returned:
            self._make(view.buffer)

    def _make(self, buffer: Buffer) -> None:
        maker = buffer.maker
        if buffer in self._made:
            return
        if isinstance(maker, Product):
            self._add_products(self._companions(buffer, maker))
        elif isinstance(maker, GroupNorm):
            self._add(GroupNormStep(buffer, maker), [buffer])
        elif step := self._formula(buffer) or attention_step(buffer, self._stored):
            self._add(step, [buffer])
        elif isinstance(maker, Pieces):
            self._add(CopyStep(buffer, maker), [buffer])
        elif isinstance(maker, Call):
            self._add(CallStep(maker), list(maker.results.values()))

    def _add(self, step: Step, results: Sequence[Buffer]) -> None:
        self._stored.update(step.reads)
        for buffer in step.reads:
            self._make(buffer)
        self.steps.append(step)
        self._made.update(results)

    def _formula(self, buffer: Buffer) -> FormulaStep | None:
        if not is_arithmetic(buffer) or buffer.maker is None:
            return None
        # One elementwise operator is as quick in torch, and needs no compiling.
        if is_elementwise(buffer) and not any(map(self._is_pending, buffer.maker.reads)):
            return None
        launches = lower(buffer.whole, self._stored, floats=True)
        return FormulaStep(launches, buffer) if launches else None

    def _is_pending(self, view: View) -> bool:
        return is_arithmetic(view.buffer) and view.buffer not in self._stored

    def _companions(self, buffer: Buffer, product: Product) -> dict[Buffer, Product]:
        """This product, with those that read the same input and can run as one with it."""
        group = {buffer: product}
        if isinstance(product.layer, nn.Linear) and product.is_bare:
            for other, each in self._readers[product.input].items():
                is_new = other not in self._made and other is not buffer and len(group) < _MAX_LAYERS
                is_alike = each.is_bare and each.norm is product.norm
                if is_new and is_alike and offer([*group.values(), each], self._like):
                    group[other] = each
        return group

    def _offers_codes(self, products: Sequence[Product]) -> bool:
        takes_rows = isinstance(products[0].layer, nn.Linear) and products[0].norm is None
        return takes_rows and offer(products, self._like, codes=True) is not None

    def _add_products(self, group: dict[Buffer, Product]) -> None:
        rounder, results = self._rounder(list(group.values()))
        self._add(ProductStep(group, rounder), [*group, *results])

    def _rounder(self, products: Sequence[Product]) -> tuple[FormulaStep | None, list[Buffer]]:
        """The kernel that computes the input as codes, and the input's buffer if it writes that too."""
        view = products[0].input
        buffer = view.buffer
        is_unmade = is_arithmetic(buffer) and buffer not in self._made
        if not self._offers_codes(products) or (not is_unmade and is_laid_out(products[0])):
            return None, []
        rounding = rounding_of(offer(products, self._like, codes=True))
        floats = is_unmade and buffer in self._stored and view.is_whole
        launches = lower(view, self._stored, floats=floats, rounding=rounding)
        if launches is None:
            return None, []
        return FormulaStep(launches, buffer if floats else None), [buffer] if floats else []
