"""The host's side of `product.cuh`: layers that read one input, and a launch that multiplies by them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qplug_kernels.runtime import ELEMENT_TYPES, Launch
from qplug_kernels.runtime.params import address_of, ceil_div, integers, pointers, structure
from qplug_kernels.weight_only.layout import BAND

SOURCES = Path(__file__).with_name("cuda")
MAX_LAYERS = 4
KERNEL_DTYPES = (torch.float16, torch.bfloat16)

_Layer = structure("Layer", pointers("weights scales row_scales bias output"), integers("channels"))
ProductField: type[ctypes.Structure] = structure(
    "Product", [("layers", _Layer * MAX_LAYERS)], pointers("input addend"), integers("tokens features")
)


@dataclass(frozen=True)
class Layer:
    """Contiguous, 16-byte aligned tensors whose first dimension runs along the `channels`.

    `bias` is [channels], in the dtype of the input.
    """

    channels: int
    weights: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    row_scales: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def halves(self) -> list[Layer]:
        """As two layers, which share this one's memory. 32 must divide the channels."""
        parts: list[dict[str, Any]] = [
            {name: each.chunk(2)[half] for name, each in self.tensors.items()} for half in range(2)
        ]
        return [replace(self, channels=self.channels // 2, **own) for own in parts]


@dataclass(frozen=True)
class Shape:
    """A product as far as choosing and compiling its kernel go. With a `gate`, two layers give one output."""

    tokens: int
    features: int
    channels: tuple[int, ...]
    dtype: torch.dtype
    gate: str | None = None

    @property
    def sources(self) -> int:
        return 2 if self.gate else 1

    @property
    def output_channels(self) -> tuple[int, ...]:
        return self.channels[:1] if self.gate else self.channels

    def runs(self, channels: int) -> int:
        """How many runs of this many channels cover the outputs."""
        return sum(ceil_div(width, channels) for width in self.output_channels)

    def macros(self) -> dict[str, str | int]:
        gate = (self.gate or "no_gate").upper()
        return {"ELEMENT": ELEMENT_TYPES[self.dtype], "LAYERS": len(self.channels), "GATE": gate}


def arranged(layers: Sequence[Layer], gate: str | None) -> list[Layer] | None:
    """The layers as one launch takes them, with a gate's halves apart, or `None` if it cannot."""
    if not gate:
        return list(layers) if len(layers) <= MAX_LAYERS else None
    if len(layers) == 1:
        return None if layers[0].channels % (2 * BAND) else layers[0].halves()
    return list(layers) if [layer.channels for layer in layers] == [layers[0].channels] * 2 else None


class ProductLaunch:
    """A launch whose parameters have a `product`, with all but the addresses of a call filled in."""

    def __init__(self, launch: Launch, shape: Shape, layers: Sequence[Layer]) -> None:
        self.launch = launch
        self._product = product = launch.params.product
        product.tokens, product.features = shape.tokens, shape.features
        for field, layer in zip(product.layers, layers, strict=False):
            for name, tensor in layer.tensors.items():
                setattr(field, name, tensor.data_ptr())
            field.channels = layer.channels
        self._outputs = list(zip(product.layers, shape.output_channels, strict=False))

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> list[Tensor]:
        """An output [..., channels] for each layer, or the gate's one, for a contiguous [..., features]."""
        self._product.input, self._product.addend = x.data_ptr(), address_of(addend)
        rows, outputs = x.shape[:-1], []
        for field, channels in self._outputs:
            outputs.append(output := x.new_empty((*rows, channels)))
            field.output = output.data_ptr()
        self.launch()
        return outputs
