"""What a block computed: buffers, each written once, and the operations that read them through views.

A reshape, a slice or a transpose is no operation. It only changes the view that the next one reads.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Layout:
    """Sizes, strides and an offset from the start of a storage, all in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def contiguous(shape: Sequence[int], offset: int = 0) -> Layout:
        return Layout(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def same_order(self, other: Layout) -> bool:
        """Whether the two have one shape, and the same strides wherever those matter."""
        axes = zip(self.shape, self.strides, other.strides, strict=False)
        return self.shape == other.shape and all(size == 1 or mine == its for size, mine, its in axes)

    @property
    def is_contiguous(self) -> bool:
        return self.same_order(Layout.contiguous(self.shape))

    def broadcast(self, shape: Sequence[int]) -> Layout:
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return Layout(tuple(shape), (0,) * (len(shape) - len(self.shape)) + tuple(own), self.offset)

    def with_axis(self, axis: int, size: int, stride: int) -> Layout:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, stride
        return Layout(tuple(shape), tuple(strides), self.offset)

    def moved(self, distance: int) -> Layout:
        return replace(self, offset=self.offset + distance)


@dataclass(eq=False)
class Buffer:
    """The result number `index` of its `maker`. Without a maker it is the storage of an input or a weight."""

    dtype: torch.dtype
    layout: Layout
    maker: Call | Product | Pieces | None = None
    index: int = 0

    @property
    def whole(self) -> View:
        return View(self, self.layout)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    layout: Layout

    @property
    def is_whole(self) -> bool:
        own = self.buffer.layout
        return self.layout.same_order(own) and self.layout.offset == own.offset


def outputs_of(result: Any) -> Sequence[Any]:
    """Those of an operator or a module, by number."""
    return result if isinstance(result, tuple | list) else (result,)


@dataclass(eq=False)
class Call:
    """An operator or a module, with views in the place of tensors. `results` go by `outputs_of`."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: dict[int, Buffer] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Such as "add", or "" for a module."""
        return "" if isinstance(self.function, nn.Module) else str(self.function.overloadpacket.__name__)

    @property
    def reads(self) -> list[View]:
        return [leaf for leaf in pytree.tree_leaves((self.args, dict(self.kwargs))) if isinstance(leaf, View)]


@dataclass(frozen=True, eq=False)
class Product:
    """`relu(addend + gain * batch_norm(layer(input)))` of a fusable layer, with the parts that are set."""

    layer: Any
    input: View
    batch_norm: nn.BatchNorm2d | None = None
    gain: View | None = None
    addend: View | None = None
    relu: bool = False

    @property
    def reads(self) -> list[View]:
        return [view for view in (self.input, self.gain, self.addend) if view is not None]

    @property
    def is_bare(self) -> bool:
        return self.batch_norm is None and self.addend is None and not self.relu


@dataclass(frozen=True, eq=False)
class Pieces:
    """A buffer that is put together from views, each copied to a layout of its own within it."""

    pieces: tuple[tuple[Layout, View], ...]

    @property
    def reads(self) -> list[View]:
        return [view for _, view in self.pieces]


@dataclass
class Graph:
    """sources: for each buffer without a maker, the place of its tensor among those of a call.

    outputs: the leaves of the result, which `structure` puts together again.
    """

    sources: dict[Buffer, int]
    outputs: list[Any]
    structure: pytree.TreeSpec

    @property
    def returned(self) -> list[View]:
        return [leaf for leaf in self.outputs if isinstance(leaf, View)]

    def buffers(self) -> Iterator[Buffer]:
        """Those that the outputs depend on, each after the ones that it reads."""
        seen: set[Buffer] = set()

        def visit(buffer: Buffer) -> Iterator[Buffer]:
            if buffer not in seen:
                seen.add(buffer)
                for view in buffer.maker.reads if buffer.maker else ():
                    yield from visit(view.buffer)
                yield buffer

        for view in self.returned:
            yield from visit(view.buffer)

    def uses(self) -> Counter[Buffer]:
        reads = (view for buffer in self.buffers() if buffer.maker for view in buffer.maker.reads)
        return Counter(view.buffer for view in (*reads, *self.returned))
