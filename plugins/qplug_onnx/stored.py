"""The base of a compressed layer's tensors in a graph, and the steps that come before any product."""

from __future__ import annotations

import onnx_ir as ir
from torch import Tensor

import qplug
from qplug_onnx.nodes import Nodes


class StoredLayer:
    """Holds a layer's codes as constants, once for all of its uses.

    `features` are the original's, or its channels. `is_read` says that `rows` will be called.
    """

    def __init__(self, op: Nodes, name: str, codes: qplug.Codes, features: int, is_read: bool) -> None:
        self.features = features
        self.input_scale, self.rotation = codes.input_scale, codes.input_rotation
        self.block = 1 if self.rotation is None else len(self.rotation)
        self.padded_features = features + -features % self.block

    def product(self, op: Nodes, input: ir.Value, bias: Tensor | None) -> ir.Value:
        """Map FP32 [..., K] to [..., N]."""
        raise NotImplementedError

    def rows(self, op: Nodes, indices: ir.Value) -> ir.Value:
        """Give the values times their scales at the indices [n], as FP32 [n, columns]."""
        raise NotImplementedError

    def prepare(self, op: Nodes, input: ir.Value, rank: int) -> ir.Value:
        """Scale, pad and rotate the last axis of an input."""
        if self.input_scale is not None:
            input = op.Mul(input, self.input_scale)
        if self.padded_features > self.features:
            input = op.Pad(input, [0, self.padded_features - self.features], None, [-1])
        return input if self.rotation is None else self._rotate(op, input, rank, self.rotation)

    def decode(self, op: Nodes, indices: ir.Value) -> ir.Value:
        """Give the float weight's rows at the indices [n], as [n, taps, features]."""
        rows = op.Reshape(self.rows(op, indices), [0, -1, self.padded_features])
        if self.rotation is not None:
            rows = self._rotate(op, rows, 3, self.rotation.T)
        if self.padded_features > self.features:
            rows = op.Slice(rows, [0], [self.features], [-1])
        return rows if self.input_scale is None else op.Mul(rows, self.input_scale)

    def _rotate(self, op: Nodes, input: ir.Value, rank: int, matrix: Tensor) -> ir.Value:
        # A zero keeps an axis as it is, so no shape is computed at run time.
        kept = [0] * (rank - 1)
        blocks = op.Reshape(input, [*kept, self.padded_features // self.block, self.block])
        return op.Reshape(op.MatMul(blocks, matrix), [*kept, self.padded_features])
