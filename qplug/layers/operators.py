"""Compressed layers as torch operators, for `torch.compile`, which cannot see into a kernel launch.

Eager calls never come here, because an operator costs the host about as much as the launch. An operator
takes only tensors and numbers, so it finds its layer by the addresses of the layer's tensors. No number in a
graph then names one layer, and a block that is compiled once serves all of its repeats.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qplug.errors import UsageError
from qplug.layers.joined_readers import join_readers_when_compiling
from qplug.layers.runner_cache import ALIGNMENT

if TYPE_CHECKING:
    from qplug.layers.base import QuantizedLayer

live_layers: weakref.WeakSet[QuantizedLayer] = weakref.WeakSet()
_by_addresses: weakref.WeakValueDictionary[tuple[int, ...], QuantizedLayer] = weakref.WeakValueDictionary()


def _addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in tensors)


def _owner(tensors: Sequence[Tensor]) -> QuantizedLayer:
    addresses = _addresses(tensors)
    layer = _by_addresses.get(addresses)
    if layer is None or _addresses(layer._stored()) != addresses:
        owners = {_addresses(live._stored()): live for live in live_layers}
        _by_addresses.clear()
        _by_addresses.update(owners)
        # Another thread may have cleared the shared table again.
        layer = owners.get(addresses)
    if layer is None:
        raise UsageError("this graph's compressed layers are gone: load the model and compile it again")
    return layer


def _refuse_export() -> None:
    """For the operators' fakes. In code that it traces, older dynamo says that it always is exporting."""
    if torch.compiler.is_exporting():
        raise UsageError(
            "torch.export cannot record a compressed layer, whose kernels need the live model; "
            "use torch.compile, or qplug.save to ship it"
        )


@torch.library.custom_op("qplug::run_layer", mutates_args=())
def run_layer(input: Tensor, tensors: list[Tensor], shape: list[int], channels_last: bool) -> Tensor:
    """The output of the layer that holds `tensors`, in the shape and the memory format promised."""
    output: Tensor = _owner(tensors)._run_checked(input)
    return output.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


@run_layer.register_fake
def _(input: Tensor, tensors: list[Tensor], shape: list[int], channels_last: bool) -> Tensor:
    _refuse_export()
    join_readers_when_compiling()
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=memory_format)


@torch.library.custom_op("qplug::run_layers", mutates_args=())
def run_layers(input: Tensor, tensors: list[Tensor], counts: list[int], widths: list[int]) -> list[Tensor]:
    """The outputs of linear layers that read one input. Each holds the next of `counts` of the `tensors`."""
    ends = itertools.accumulate(counts)
    first, *others = (_owner(tensors[end - count : end]) for count, end in zip(counts, ends, strict=True))
    is_ready = input.dtype in (torch.float16, torch.bfloat16) and first._is_laid_out(input)
    if is_ready and input.data_ptr() % ALIGNMENT == 0 and (fused := first.fused_runner(input, others)):
        return [output.contiguous() for output in fused(input)]
    return [layer._run_checked(input).contiguous() for layer in (first, *others)]


@run_layers.register_fake
def _(input: Tensor, tensors: list[Tensor], counts: list[int], widths: list[int]) -> list[Tensor]:
    return [input.new_empty((*input.shape[:-1], width)) for width in widths]


@torch.library.custom_op("qplug::decode_weight", mutates_args=())
def decode_weight(tensors: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    """The float weight of the layer that holds `tensors`. The compiler drops it if no value is used."""
    return _owner(tensors).dequantize().to(dtype, memory_format=torch.contiguous_format, copy=True)


@decode_weight.register_fake
def _(tensors: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    _refuse_export()
    return tensors[0].new_empty(shape, dtype=dtype)


@torch.library.custom_op("qplug::look_up", mutates_args=())
def look_up(tokens: Tensor, tensors: list[Tensor], features: int, dtype: torch.dtype) -> Tensor:
    """Rows of the weight of the linear layer that holds `tensors`."""
    layer: Any = _owner(tensors)
    rows: Tensor = layer.look_up(tokens)
    return rows


@look_up.register_fake
def _(tokens: Tensor, tensors: list[Tensor], features: int, dtype: torch.dtype) -> Tensor:
    _refuse_export()
    return tokens.new_empty((*tokens.shape, features), dtype=dtype)


def borrow_gradient(output: Tensor, surrogate: Tensor) -> Tensor:
    """The values of `output` with the gradient of `surrogate`, whose values a compiler never computes."""
    borrowed: Tensor = _BorrowGradient.apply(output, surrogate)  # type: ignore[no-untyped-call]
    return borrowed


class _BorrowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, surrogate: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
