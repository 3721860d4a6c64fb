"""The bases that make a compressed layer a drop-in for `nn.Linear` or `nn.Conv2d`.

A subclass gives its tensors to `__init__`, and implements `dequantize` and `build_runner`. The base takes
care of odd inputs, autocast, gradients, `.weight`, moves, copies, offloading and `torch.compile`.

NaN or inf in one row of the input shows in that row's output alone. Gradients reach the input and the bias.
diffusers' group offloading works, with streams too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qplug.layers import operators
from qplug.layers.base import QuantizedLayer
from qplug.layers.label import CONV_GEOMETRY


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[misc, override]
    """A compressed `nn.Linear`. `dequantize` gives [N, K], and the runner maps [..., K] to [..., N]."""

    _geometry = ("in_features", "out_features")

    def dequantize_rows(self, rows: Tensor) -> Tensor:
        """Decode the rows at the indices [n] to FP32 [n, K]. Only an embedding table needs it quick."""
        return self.dequantize().index_select(0, rows)

    def look_up(self, tokens: Tensor) -> Tensor:
        """Give the rows [..., K] of `weight` at the indices [...]."""
        if torch.compiler.is_compiling():
            rows: Tensor = operators.look_up(tokens, self._stored(), self.in_features, self._weight_dtype)
            return rows
        if tokens.numel() == 0:
            return tokens.new_empty((*tokens.shape, self.in_features), dtype=self._weight_dtype)
        # A tied head would otherwise pack the table anew after each token's look-up.
        self._cache.keeps_buffers = True
        with torch._C._DisableAutocast():
            rows = self.dequantize_rows(tokens.flatten())
        return rows.to(self._weight_dtype).contiguous().view(*tokens.shape, self.in_features)

    def _is_laid_out(self, input: Tensor) -> bool:
        shape = input.shape
        return bool(shape) and shape[-1] == self.in_features and 0 not in shape and input.is_contiguous()

    def _output_shape(self, shape: Sequence[int]) -> list[int]:
        return linear_output_shape(shape, self.in_features, self.out_features)

    def _float_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(input, weight, bias)

    def _gradients(self, gradient: Tensor, input_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        return gradient @ self._decode(gradient.dtype), gradient.reshape(-1, self.out_features).sum(0)


class QuantizedConv2d(QuantizedLayer, nn.Conv2d):  # type: ignore[override]
    """A compressed `nn.Conv2d`, with its `stride`, `padding` and so on. `dequantize` gives [N, C, R, S]."""

    _geometry = CONV_GEOMETRY

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # PEFT makes an adapter's float convolutions by calling the layer's class with channel counts.
        if len(args) >= 3 and isinstance(args[0], int) and isinstance(args[1], int):
            return nn.Conv2d(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, layer: nn.Conv2d, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(layer, tensors)
        left, right, top, bottom = self._reversed_padding_repeated_twice
        # The height and the width of the smallest input, which gives one output pixel.
        self._smallest = tuple(
            dilation * (size - 1) + 1 - padding
            for size, dilation, padding in zip(
                self.kernel_size, self.dilation, (top + bottom, left + right), strict=True
            )
        )

    def _is_laid_out(self, input: Tensor) -> bool:
        shape = input.shape
        return (
            len(shape) == 4
            and shape[1] == self.in_channels
            and shape[2] >= self._smallest[0]
            and shape[3] >= self._smallest[1]
            and 0 not in shape
            and (input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last))
        )

    def _output_shape(self, shape: Sequence[int]) -> list[int]:
        if len(shape) not in (3, 4) or shape[-3] != self.in_channels:
            raise RuntimeError(f"expected {self.in_channels} input channels, but got the shape {list(shape)}")
        if shape[-2] < max(self._smallest[0], 1) or shape[-1] < max(self._smallest[1], 1):
            raise RuntimeError(f"an input of shape {list(shape)} is smaller than the kernel")
        height = (shape[-2] - self._smallest[0]) // self.stride[0] + 1
        width = (shape[-1] - self._smallest[1]) // self.stride[1] + 1
        return [*shape[:-3], self.out_channels, height, width]

    def _float_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = self._conv_forward(input, weight, bias)
        return output

    def _gradients(self, gradient: Tensor, input_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        # The map is linear, so any input gives the gradient, and autograd knows every mode of padding.
        with torch.enable_grad():
            input = gradient.new_zeros(input_shape, requires_grad=True)
            output = self._conv_forward(input, self._decode(gradient.dtype), None)
        (of_input,) = torch.autograd.grad(output, input, gradient)
        return of_input, gradient.movedim(-3, 0).flatten(1).sum(1)

    def _is_channels_last(self, input: Tensor) -> bool:
        return input.ndim == 4 and input.stride(1) == 1 and not input.is_contiguous()

    def _run_aligned(self, input: Tensor) -> Tensor:
        if input.ndim == 3:
            return super()._run_aligned(input[None])[0]
        return super()._run_aligned(input)


def linear_output_shape(shape: Sequence[int], in_features: int, out_features: int) -> list[int]:
    if len(shape) == 0 or shape[-1] != in_features:
        raise RuntimeError(f"expected {in_features} input features, but got the shape {list(shape)}")
    return [*shape[:-1], out_features]
