"""The form in which recovery trains the blocks that a layer has kept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

import qplug
from qplug_kernels.bsr.weight import BsrWeight


class TrainableBsr(qplug.Trainable):
    """shift: like the values, in units of their root mean square. Where a block overhangs, it stays zero."""

    rates: ClassVar[Mapping[str, float]] = {"shift": 2.5e-3}

    def __init__(self, weight: BsrWeight) -> None:
        super().__init__()
        self._weight = weight
        self._unit = weight.values.float().square().mean().sqrt()
        self.shift = nn.Parameter(torch.zeros_like(weight.values, dtype=torch.float32))

    def forward(self) -> Tensor:
        return replace(self._weight, values=self._values()).to_dense()

    def tensors(self) -> dict[str, Tensor]:
        return {"values": self._values().to(self._weight.values.dtype)}

    def _values(self) -> Tensor:
        return self.shift * self._unit + self._weight.values
