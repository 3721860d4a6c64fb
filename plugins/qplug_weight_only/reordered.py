"""A layer whose columns are stored in another order than its inputs, as GPTQ's act-order leaves them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

import qplug
from qplug_weight_only.layer import WeightOnlyLinear
from qplug_weight_only.packed import PackedWeight

ORDER = "input_order"


class ReorderedLinear(WeightOnlyLinear):
    """Column j of the codes multiplies the input `input_order[j]`. The kernels get the gathered inputs."""

    input_order: Tensor
    # Fused steps and grouped experts would read the inputs as they lie.
    fusable = False
    experts_runner = None  # type: ignore[assignment]

    def __init__(
        self, layer: nn.Linear, tensors: Mapping[str, Tensor], format: qplug.WeightFormat, kernel: str
    ) -> None:
        order = tensors[ORDER]
        in_turn = torch.arange(layer.in_features, dtype=torch.int32, device=order.device)
        if order.dtype != torch.int32 or not (order.is_meta or torch.equal(order.sort().values, in_turn)):
            raise ValueError(f'"{ORDER}" must name each of the {layer.in_features} inputs once, as int32')
        super().__init__(layer, tensors, format, kernel)

    @property
    def packed(self) -> PackedWeight:
        packed = super().packed
        return replace(packed, tensors={name: each for name, each in packed.tensors.items() if name != ORDER})

    def dequantize(self) -> Tensor:
        return self.packed.dequantize()[:, self.input_order.argsort()]

    def dequantize_rows(self, rows: Tensor) -> Tensor:
        return super().dequantize_rows(rows)[:, self.input_order.argsort()]

    def export_codes(self) -> qplug.Skip:  # type: ignore[override]
        return qplug.Skip("has its groups scattered over the inputs (act-order)")

    def build_runner(self) -> qplug.Runner:
        gather = functools.partial(torch.index_select, dim=-1, index=self.input_order)
        return qplug.PreparingRunner(super().build_runner(), gather, "reordered inputs")

    def expert_matrix(self) -> None:
        return None
