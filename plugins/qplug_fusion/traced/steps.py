"""What a fused block runs. A step reads and adds to a table of tensors by buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qplug_fusion.traced.graph import Buffer, Call, GroupNorm, Layout, Pieces, Product, View, outputs_of
from qplug_fusion.traced.lowering import Launch
from qplug_kernels.formulas.formula import Codes, Rounding
from qplug_kernels.formulas.launch import FormulaKernel
from qplug_kernels.int8.cuda import Norm, group_norm
from qplug_kernels.int8.weights import aligned
from qplug_kernels.steps import Steps

Tensors = dict[Buffer, Tensor]


class StaleError(Exception):
    """A layer no longer offers what it did, as after loading other weights."""


class Step(Protocol):
    reads: list[Buffer]

    def __call__(self, tensors: Tensors, like: Tensor, /) -> None:
        """`like` has the block's device and dtype."""


def resolve(value: Any, tensors: Tensors) -> Any:
    """With tensors in the place of views."""
    if isinstance(value, View):
        tensor, layout = tensors[value.buffer], value.layout
        is_itself = layout is value.buffer.layout
        return tensor if is_itself else tensor.as_strided(layout.shape, layout.strides, layout.offset)
    return [resolve(item, tensors) for item in value] if isinstance(value, list | tuple) else value


class CallStep:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.reads = [view.buffer for view in call.reads]

    def __call__(self, tensors: Tensors, like: Tensor) -> None:
        call = self._call
        kwargs = {name: resolve(value, tensors) for name, value in call.kwargs.items()}
        result = call.function(*resolve(call.args, tensors), **kwargs)
        leaves = outputs_of(result)
        for index, buffer in call.results.items():
            tensors[buffer] = laid_out(leaves[index], buffer)


class CopyStep:
    def __init__(self, buffer: Buffer, maker: Pieces) -> None:
        self._buffer, self._pieces = buffer, maker.pieces
        self.reads = [view.buffer for view in maker.reads]

    def __call__(self, tensors: Tensors, like: Tensor) -> None:
        tensors[self._buffer] = _empty(self._buffer, like)
        for place, view in self._pieces:
            resolve(View(self._buffer, place), tensors).copy_(resolve(view, tensors))


class FormulaStep:
    """Writes the buffer `result`, if there is one, and the codes that it is given."""

    def __init__(self, launches: Sequence[Launch], result: Buffer | None) -> None:
        self._kernels = [(FormulaKernel(launch.rows), launch.operands) for launch in launches]
        self._result = result
        self.rounding = launches[0].rows.formula.rounding
        self.reads = [buffer for launch in launches for buffer in launch.operands]

    def __call__(self, tensors: Tensors, like: Tensor, codes: Codes | None = None) -> None:
        output = None
        if self._result is not None:
            output = tensors[self._result] = _empty(self._result, like)
        for kernel, operands in self._kernels:
            kernel([tensors[buffer] for buffer in operands], output, codes)


class GroupNormStep:
    def __init__(self, buffer: Buffer, maker: GroupNorm) -> None:
        self._buffer, self._maker = buffer, maker
        self.reads = [maker.input.buffer]

    def __call__(self, tensors: Tensors, like: Tensor) -> None:
        if (norm := kernel_norm(self._maker, like)) is None:
            raise StaleError
        tensors[self._buffer] = group_norm(resolve(self._maker.input, tensors), norm)


class ProductStep:
    """Layers that read one input, which `rounder` computes as codes if there is one.

    It holds no runner, which would keep a layer's tensors on the GPU after they were offloaded.
    """

    def __init__(self, products: dict[Buffer, Product], rounder: FormulaStep | None) -> None:
        self._results, self._products, self._rounder = list(products), list(products.values()), rounder
        first = self._products[0]
        self._extras = [view for view in (first.addend, first.gain) if view is not None]
        self._request = _request(self._products, codes=rounder is not None)
        self._is_laid_out = is_laid_out(first)
        self._is_plain = first.is_bare and len(products) == 1 and not (rounder or first.norm)
        self.reads = [
            *(rounder.reads if rounder else [first.input.buffer]),
            *(view.buffer for view in self._extras),
        ]

    def __call__(self, tensors: Tensors, like: Tensor) -> None:
        first = self._products[0]
        if self._is_plain:
            outputs = first.layer(resolve(first.input, tensors))
        else:
            fused = self._request.ask(first.layer, like)
            if fused is None:
                raise StaleError
            outputs = fused(*self._inputs(fused, tensors, like), *resolve(self._extras, tensors))
        for buffer, output in zip(self._results, outputs_of(outputs), strict=True):
            if first.reshaped:
                output = output.contiguous().as_strided(buffer.layout.shape, buffer.layout.strides)
            tensors[buffer] = laid_out(output, buffer)

    def _inputs(self, fused: Any, tensors: Tensors, like: Tensor) -> list[Tensor]:
        view = self._products[0].input
        if self._rounder is None:
            input = resolve(view, tensors)
            return [input if self._is_laid_out else input.clone(memory_format=torch.contiguous_format)]
        if rounding_of(fused) != self._rounder.rounding:
            raise StaleError
        *rows, features = view.layout.shape
        values = like.new_empty((*rows, aligned(features)), dtype=torch.int8)
        scales = like.new_empty(rows, dtype=torch.float32)
        self._rounder(tensors, like, Codes(values, scales, fused.input_scale))
        return [values, scales]


def offer(products: Sequence[Product], like: Tensor, codes: bool = False) -> Callable[..., Any] | None:
    """What the first one's layer gives for running them as one."""
    first = products[0]
    shape = first.input.layout.shape
    is_unbatched = isinstance(first.layer, nn.Conv2d) and len(shape) != 4
    if first.input.buffer.dtype != like.dtype or 0 in shape or is_unbatched:
        return None
    return _request(products, codes).ask(first.layer, like)


def _request(products: Sequence[Product], codes: bool) -> Steps:
    first, *others = products
    return Steps(
        norm=first.norm,
        activation="silu" if first.silu else None,
        others=[each.layer for each in others],
        gate="gelu" if first.geglu else None,
        gain=first.gain is not None,
        codes=codes,
        batch_norm=first.batch_norm,
        relu=first.relu,
    )


def kernel_norm(norm: GroupNorm, like: Tensor) -> Norm | None:
    """Describe the norm with the weights that it has now, or give `None` if the kernels cannot read those."""
    return Norm.of(norm.module, like.dtype, like.device, norm.silu)


def is_laid_out(product: Product) -> bool:
    """Whether a fused runner can read the product's input where it lies."""
    layout = product.input.layout
    is_image = isinstance(product.layer, nn.Conv2d) and layout.is_channels_last
    return (layout.is_contiguous or is_image) and layout.is_aligned


def rounding_of(fused: Any) -> Rounding:
    return Rounding(fused.input_scale is not None, fused.rotated)


def _empty(buffer: Buffer, like: Tensor) -> Tensor:
    return like.new_empty_strided(buffer.layout.shape, buffer.layout.strides, dtype=buffer.dtype)


def laid_out(tensor: Tensor, buffer: Buffer) -> Tensor:
    """Views and kernels go by the recorded strides, which a fused layer or a pure operator need not keep."""
    layout = buffer.layout
    if tensor.storage_offset() == layout.offset and (
        tensor.stride() == layout.strides or Layout.of(tensor).same_order(layout)
    ):
        return tensor
    if layout.offset:
        raise StaleError
    return _empty(buffer, tensor).copy_(tensor)
