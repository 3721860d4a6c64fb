"""A layer whose columns are stored in another order than its inputs, as GPTQ's act-order leaves them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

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
        return _Gathering(super().build_runner(), self.input_order)

    def expert_matrix(self) -> None:
        return None


class _Gathering:
    """Stands for another runner in all but its call."""

    def __init__(self, runner: qplug.Runner, order: Tensor) -> None:
        self._runner, self._order = runner, order
        self.implementation = f"{runner.implementation}, reordered inputs"

    def __call__(self, input: Tensor) -> Tensor:
        return self._runner(input.index_select(-1, self._order))

    def __getattr__(self, name: str) -> Any:
        if name == "fuse" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._runner, name)
