"""A layer with float inputs and integer weights in groups, for MatMulNBits and GatherBlockQuantized."""

from __future__ import annotations

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

import qplug
from qplug_onnx.nodes import CONTRIB, Nodes
from qplug_onnx.rules import stored_bits, stored_block
from qplug_onnx.stored import StoredLayer


class WeightOnlyLayer(StoredLayer):
    def __init__(self, op: Nodes, name: str, codes: qplug.Codes, features: int, is_read: bool) -> None:
        super().__init__(op, name, codes, features, is_read)
        bits, block = stored_bits(codes), stored_block(codes)
        codes = codes.regroup(block)
        self.outputs, self.columns = codes.values.shape
        self.layout = {"bits": bits, "block_size": block, "domain": CONTRIB}
        # Without zero points the operators subtract the middle code.
        lowest, middle = int(codes.format.levels[0]), 2 ** (bits - 1)
        self.zero_points = None
        if codes.zero_points is None and -middle <= lowest and codes.format.levels[-1] < middle:
            unsigned = codes.values.int() + middle
        else:
            zeros = torch.zeros_like(codes.scales) if codes.zero_points is None else codes.zero_points
            self.zero_points = op.value(_packed(zeros.int() - lowest, bits), f"{name}.zero_points")
            unsigned = codes.indices()
        packed = _packed(functional.pad(unsigned, (0, -self.columns % block)), bits)
        self.codes = op.value(packed.view(self.outputs, -1, block * bits // 8), f"{name}.codes")
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(codes.format.scales, torch.float32)
        self.scales = op.Cast(op.value(codes.scales.to(dtype), f"{name}.scales"), to=ir.DataType.FLOAT)

    def product(self, op: Nodes, input: ir.Value, bias: Tensor | None) -> ir.Value:
        operands = self.prepare(op, input, len(input.shape)), self.codes, self.scales, self.zero_points
        output = op.MatMulNBits(*operands, K=self.columns, N=self.outputs, **self.layout)
        return output if bias is None else op.Add(output, bias)

    def rows(self, op: Nodes, indices: ir.Value) -> ir.Value:
        operands = op.Reshape(self.codes, [0, -1]), indices, self.scales, self.zero_points
        return op.Slice(op.GatherBlockQuantized(*operands, **self.layout), [0], [self.columns], [-1])


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of unsigned codes into whole bytes, low bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device="cpu")
    bytewise = functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % len(shifts)))
    return torch.sum(bytewise.unflatten(1, (-1, len(shifts))) << shifts, 2, dtype=torch.uint8)
