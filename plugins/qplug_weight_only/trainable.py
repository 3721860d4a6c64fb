"""The form in which recovery trains a weight of any format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

import qplug
from qplug_weight_only.packed import PackedWeight

_MAX_SCALE = torch.finfo(torch.float16).max


class TrainableCodes(qplug.Trainable):
    """`codes` [N, groups, size] is each weight's place among the levels, before rounding.

    `growth` [N, groups, 1] is the log of each scale's change. Scales of a single byte are too coarse to
    train, so they stay.
    """

    rates: ClassVar[Mapping[str, float]] = {"growth": 2e-3, "codes": 3e-3}

    def __init__(self, codes: qplug.Codes) -> None:
        super().__init__()
        self._features, self._format = codes.values.shape[1], codes.format
        # The parameter takes the place of the values.
        self._start = replace(codes, values=codes.values.new_empty(0))
        self._scales = codes.scales.float()[:, :, None].contiguous()
        group = codes.group or self._features
        padded = functional.pad(codes.indices().float(), (0, -self._features % group))
        self.codes = nn.Parameter(padded.unflatten(1, (-1, group)).contiguous())
        self.growth = nn.Parameter(torch.zeros_like(self._scales))

    def forward(self) -> Tensor:
        weights, minimums = self._values() * self._grown_scales(), self._start.minimums
        return self._by_row(weights if minimums is None else weights - minimums[:, :, None])

    def tensors(self) -> Mapping[str, Tensor]:
        scales = self._grown_scales()[:, :, 0].clamp(-_MAX_SCALE, _MAX_SCALE)
        return PackedWeight.of(
            replace(self._start, values=self._by_row(self._values()), scales=scales)
        ).tensors

    def _values(self) -> Tensor:
        levels, zero_points = self._format.levels, self._start.zero_points
        places = self.rounded(self.codes, 0, len(levels) - 1)
        if self._format.is_integer:
            return places + (
                levels[0] if zero_points is None else levels[0] - zero_points[:, :, None].float()
            )
        # The gradient takes a table's steps to be even.
        slope = (levels[-1] - levels[0]) / (len(levels) - 1)
        return self._format.levels_at(places.detach()) + slope * (places - places.detach())

    def _grown_scales(self) -> Tensor:
        return self._scales * (self.growth * (self._format.scales in ("fp16", "fp32"))).exp()

    def _by_row(self, groups: Tensor) -> Tensor:
        rows = groups.flatten(1)
        return rows if rows.shape[1] == self._features else rows[:, : self._features]
