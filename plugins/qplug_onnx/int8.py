"""A layer with INT8 weights whose input is rounded too, with a scale for each token or image."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch import Tensor, nn

import qplug
from qplug_onnx.nodes import CONTRIB, Nodes
from qplug_onnx.stored import StoredLayer

_MAX_CODE = 127
_MIDDLE = torch.tensor(128, dtype=torch.uint8, device="cpu")


class Int8Layer(StoredLayer):
    def __init__(self, op: Nodes, name: str, codes: qplug.Codes, features: int, is_read: bool) -> None:
        super().__init__(op, name, codes, features, is_read)
        self.scales = codes.scales.float().flatten()
        values = codes.values.to(torch.int8)
        # Look-ups need whole rows. ONNX Runtime transposes them for a tied head as it loads the model.
        self.codes = op.value(values if is_read else values.T, f"{name}.codes")
        self.columns = op.Transpose(self.codes) if is_read else self.codes

    def rows(self, op: Nodes, indices: ir.Value) -> ir.Value:
        values = op.Cast(op.Gather(self.codes, indices), to=ir.DataType.FLOAT)
        return op.Mul(values, op.Unsqueeze(op.Gather(self.scales, indices), [1]))

    def product(self, op: Nodes, input: ir.Value, bias: Tensor | None) -> ir.Value:
        rank = len(input.shape)
        rows = self.prepare(op, input, rank)
        # A row of zeros gets a step of zero, which makes its codes immaterial.
        step = op.Mul(op.ReduceMax(op.Abs(rows), [-1]), 1 / _MAX_CODE)
        shape = op.shape_of(step, ir.Shape([*input.shape[:-1], 1]))
        zeros = op.ConstantOfShape(shape, value=ir.tensor(_MIDDLE[None]))
        # The step of a lone vector counts as the whole tensor's, which may have no blocks.
        block = self.padded_features if rank > 1 else 0
        codes = op.QuantizeLinear(rows, step, zeros, axis=rank - 1, block_size=block)
        output = self._multiply(op, codes, step, op.value(_MIDDLE), self.scales, None)
        # The operator would add a bias before it applies the steps. An Add would be fused into a slower GELU.
        return output if bias is None else op.Sum(output, bias)

    def convolve(self, op: Nodes, input: ir.Value, layer: nn.Conv2d, gain: Tensor, bias: Tensor) -> ir.Value:
        """Map FP32 [B, C, H, W] to [B, N, H', W']. The weights of each output are multiplied by its `gain`.

        The work is done with the channels last, and ONNX Runtime cancels the transposes between layers.
        """
        images = self.prepare(op, op.Transpose(input, perm=[0, 2, 3, 1]), 4)
        left, right, top, bottom = padding = layer._reversed_padding_repeated_twice
        shape = op.shape_of(images, ir.Shape([input.shape[0], *input.shape[2:], self.padded_features]))
        pixels = _pixels(op, shape, layer)

        def one_image(op: Nodes, image: ir.Value) -> ir.Value:
            codes, step, zero = op.DynamicQuantizeLinear(image, outputs=3)
            if any(padding):
                codes = op.Pad(codes, [top, left, 0, bottom, right, 0], zero)
            if (*layer.kernel_size, *layer.stride) != (1, 1, 1, 1):
                taps = op.Gather(op.Reshape(codes, [-1, self.padded_features]), pixels)
                codes = op.Reshape(taps, [0, 0, -1])
            return self._multiply(op, codes, step, zero, self.scales * gain, bias)

        # The quick operators take one scale for a whole tensor, so each image goes through them alone.
        outputs = op.Scan(images, body=op.subgraph(one_image, 1), num_scan_inputs=1)
        return op.Transpose(outputs, perm=[0, 3, 1, 2])

    def _multiply(
        self, op: Nodes, codes: ir.Value, step: ir.Value, zero: ir.Value, scales: Tensor, bias: Tensor | None
    ) -> ir.Value:
        """Multiply by signed weights where that is exact, and else by unsigned ones, which are slower.

        ONNX Runtime settles the condition as it loads the model, and keeps only that branch's weights.
        """
        units, offsets = op.value(scales), None if bias is None else op.value(bias)

        def by(op: Nodes, weights: ir.Value, middle: Tensor | None) -> ir.Value:
            return op.MatMulIntegerToFloat(codes, weights, step, units, zero, middle, offsets, domain=CONTRIB)

        def unsigned(op: Nodes) -> ir.Value:
            shifted = op.Add(op.Cast(self.columns, to=ir.DataType.INT32), _MIDDLE.int())
            return by(op, op.Cast(shifted, to=ir.DataType.UINT8), _MIDDLE)

        signed = op.subgraph(lambda op: by(op, self.columns, None))
        return op.If(_has_exact_sums(op), then_branch=signed, else_branch=op.subgraph(unsigned))


def _has_exact_sums(op: Nodes) -> ir.Value:
    """Try a product that saturates on an x86 processor without VNNI, which adds pairs in 16 bits."""
    size, largest = 16, 255
    inputs = torch.full((size, size), largest, dtype=torch.uint8, device="cpu")
    weights = torch.full((size, size), _MAX_CODE, dtype=torch.int8, device="cpu")
    sums = op.Cast(op.ReduceMin(op.MatMulInteger(inputs, weights), keepdims=0), to=ir.DataType.INT64)
    return op.Equal(sums, size * largest * _MAX_CODE)


def _pixels(op: Nodes, shape: ir.Value, layer: nn.Conv2d) -> ir.Value:
    """Give each tap's place in a padded, flattened image, as [H', W', R, S]. `shape` is the batch's."""
    left, right, top, bottom = layer._reversed_padding_repeated_twice
    height, width = op.Add(op.Gather(shape, 1), top + bottom), op.Add(op.Gather(shape, 2), left + right)
    places = []
    for size, taps, stride, dilation in zip(
        (height, width), layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        starts = op.Range(0, op.Sub(size, dilation * (taps - 1)), stride)
        places.append(op.Add(op.Unsqueeze(starts, [1]), [dilation * tap for tap in range(taps)]))
    return op.Add(op.Unsqueeze(op.Mul(places[0], width), [1, 3]), op.Unsqueeze(places[1], [0, 2]))
