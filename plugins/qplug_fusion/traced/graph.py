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

from qplug_kernels.formulas.formula import VECTOR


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

    @staticmethod
    def channels_last(shape: Sequence[int]) -> Layout:
        _, channels, height, width = shape
        return Layout(tuple(shape), (height * width * channels, 1, width * channels, channels))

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

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) == 4 and self.same_order(Layout.channels_last(self.shape))

    @property
    def is_aligned(self) -> bool:
        return self.offset % VECTOR == 0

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
    maker: Maker | None = None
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
    """An operator or a module, with views in the place of tensors. `results` go by `outputs_of`.

    layer_norm: the module that describes this operator, which is how a runner takes a norm.
    """

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: dict[int, Buffer] = field(default_factory=dict)
    layer_norm: nn.LayerNorm | None = None

    @property
    def name(self) -> str:
        """Such as "add", or "" for a module."""
        return "" if isinstance(self.function, nn.Module) else str(self.function.overloadpacket.__name__)

    @property
    def reads(self) -> list[View]:
        return [leaf for leaf in pytree.tree_leaves((self.args, dict(self.kwargs))) if isinstance(leaf, View)]


@dataclass(frozen=True, eq=False)
class Product:
    """`relu(addend + gain * batch_norm(layer(silu(norm(input)))))` of a fusable layer, with the parts set.

    geglu: the result is `values * gelu(gates)` of the layer's two halves, and nothing follows that.
    reshaped: the result's buffer is the same memory in another shape, as an image is of its tokens.
    """

    layer: Any
    input: View
    norm: nn.Module | None = None
    silu: bool = False
    geglu: bool = False
    batch_norm: nn.BatchNorm2d | None = None
    gain: View | None = None
    addend: View | None = None
    relu: bool = False
    reshaped: bool = False

    @property
    def reads(self) -> list[View]:
        return [view for view in (self.input, self.gain, self.addend) if view is not None]

    @property
    def is_bare(self) -> bool:
        """Whether nothing follows the layer."""
        return self.batch_norm is None and self.addend is None and not (self.relu or self.geglu)


@dataclass(frozen=True, eq=False)
class GroupNorm:
    """`silu(module(input))`, or the norm alone, of [B, C, H, W], from channels last to channels last."""

    module: nn.GroupNorm
    input: View
    silu: bool = False

    @property
    def reads(self) -> list[View]:
        return [self.input]


@dataclass(frozen=True, eq=False)
class Pieces:
    """A buffer that is put together from views, each copied to a layout of its own within it."""

    pieces: tuple[tuple[Layout, View], ...]

    @property
    def reads(self) -> list[View]:
        return [view for _, view in self.pieces]


Maker = Call | Product | GroupNorm | Pieces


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
