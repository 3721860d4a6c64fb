"""Runs an INT8 layer on a CPU: rounds the input, multiplies, and gives the output the input's layout."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from qplug_kernels.int8.cpu import choice
from qplug_kernels.int8.cpu.inputs import quantize_images, quantize_rows
from qplug_kernels.int8.cpu.products import PlainMatrix, Product, pack
from qplug_kernels.int8.cpu.saturation import split
from qplug_kernels.int8.geometry import ConvGeometry, is_channels_last
from qplug_kernels.int8.packing import load_rows, stored_values
from qplug_kernels.int8.weights import Int8Weights

# With fewer pixels in an image, reading the weights once for each costs more than transposing the batch.
_MANY_PIXELS = 32


class _Runner:
    """`restore`, unless it is `None`, rebuilds the stored values from the product's copy."""

    def __init__(self, weights: Int8Weights, geometry: ConvGeometry | None = None) -> None:
        self._input_scale, self._rotated = weights.input_scale, weights.rotated
        self._bias = None if weights.bias is None else weights.bias.detach().float()
        self._product: Product
        self._copies, self.restore = True, None
        remarks = ["2:4 as dense"] if weights.sparse else []
        plain = (geometry is None or geometry.is_pointwise) and choice.reads_plain_matrices()
        if plain and not weights.sparse:
            self._product, self._copies = PlainMatrix(weights.values, weights.scale), False
        else:
            matrix, scale = load_rows(weights, slice(None)).contiguous(), weights.scale
            if plain:
                self._product = PlainMatrix(matrix, scale)
            elif choice.sums_are_exact(geometry is not None):
                self._product = pack(matrix, scale, geometry)
            else:
                self._product = split(matrix, scale, geometry)
                remarks.append("no VNNI")
            # The runner must not keep the stored values alive.
            layout = dataclasses.replace(weights, values=torch.empty_like(weights.values, device="meta"))
            product = self._product
            self.restore = lambda: stored_values(product.matrix(), layout)
        self.implementation = f"cpu ({', '.join(remarks)})" if remarks else "cpu"

    @property
    def extra_bytes(self) -> int:
        return self._product.nbytes if self._copies else 0

    def __call__(self, input: Tensor) -> Tensor:
        # A small layer's time goes to its twenty calls of torch, and autograd need not follow temporaries.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self._run(input)

    def _run(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def _multiply(self, codes: Tensor, factor: Tensor | float) -> Tensor:
        if isinstance(factor, float):
            return self._product(codes, 1 / factor if factor else math.nan, self._bias)
        # A product's epilogue takes a single step, so several need a pass of their own.
        output = self._product(codes, 1.0, None)
        if output.ndim > 2:
            factor = factor.view(-1, 1, 1, 1)
        if self._bias is None:
            return output.div_(factor)
        return torch.addcdiv(self._bias, output, factor, out=output)


class LinearRunner(_Runner):
    def _run(self, input: Tensor) -> Tensor:
        output = self._multiply(*quantize_rows(input, self._input_scale, self._rotated))
        if input.dtype != torch.float32:
            output = output.to(input.dtype)
        return output.view(*input.shape[:-1], -1)


class ConvRunner(_Runner):
    def _run(self, input: Tensor) -> Tensor:
        if is_channels_last(input):
            quantized = quantize_images(
                input.permute(0, 2, 3, 1), self._input_scale, self._rotated, last=True
            )
            return self._multiply(*quantized).to(input.dtype).permute(0, 3, 1, 2)
        codes, factor = quantize_images(input, self._input_scale, self._rotated, last=False)
        batch, channels, height, width = codes.shape
        if isinstance(self._product, PlainMatrix) and height * width >= _MANY_PIXELS:
            output = self._product.channels_first(codes.flatten(2), factor, self._bias).to(input.dtype)
        else:
            output = self._multiply(_transpose(codes, channels).view(batch, height, width, channels), factor)
            _, height, width, _ = output.shape
            output = _transpose(output.to(input.dtype), height * width)
        return output.view(batch, -1, height, width)


def _transpose(batch: Tensor, rows: int) -> Tensor:
    """Transposes each element of a batch, read as a matrix of so many rows.

    Shuffling the channels of one pixel does just that, and about twice as fast as `contiguous`.
    """
    return torch.channel_shuffle(batch.reshape(len(batch), 1, 1, -1).permute(0, 3, 1, 2), rows)
