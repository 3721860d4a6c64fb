"""The form in which recovery trains a 4-bit weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

import qplug
from qplug_kernels.int4.weight import MAX_CODE, MIN_CODE, Int4Weight

_MAX_SCALE = torch.finfo(torch.float16).max


class TrainableInt4(qplug.Trainable):
    """codes: [N, groups, size], before rounding. growth: [N, groups, 1], the log of each scale's change."""

    rates: ClassVar[Mapping[str, float]] = {"growth": 2e-3, "codes": 3e-3}

    def __init__(self, weight: Int4Weight) -> None:
        super().__init__()
        codes, scales = weight.unpack()
        self._features, self._group = weight.in_features, weight.group
        self._scales = scales.float()[:, :, None].contiguous()
        padded = functional.pad(codes.float(), (0, -self._features % self._group))
        self.codes = nn.Parameter(padded.unflatten(1, (-1, self._group)).contiguous())
        self.growth = nn.Parameter(torch.zeros_like(self._scales))

    def forward(self) -> Tensor:
        return self._by_row(self.rounded(self.codes, MIN_CODE, MAX_CODE) * self._grown_scales())

    def tensors(self) -> dict[str, Tensor]:
        codes = self._by_row(self.rounded(self.codes, MIN_CODE, MAX_CODE)).to(torch.int8)
        scales = self._grown_scales()[:, :, 0].clamp(-_MAX_SCALE, _MAX_SCALE).half()
        weight = Int4Weight.pack(codes, scales, self._group)
        return {"codes": weight.codes.contiguous(), "scales": weight.scales}

    def _grown_scales(self) -> Tensor:
        return self._scales * self.growth.exp()

    def _by_row(self, groups: Tensor) -> Tensor:
        rows = groups.flatten(1)
        return rows if rows.shape[1] == self._features else rows[:, : self._features]
