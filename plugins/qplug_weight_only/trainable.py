"""The form in which recovery trains a weight of any format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

import qplug
from qplug_weight_only.packed import PackedWeight


class TrainableCodes(qplug.Trainable):
    """`codes` [N, groups, size] is each weight's place among the levels, before rounding.

    `growth` [1, N, count] is the log of the change of each float that the scales are made of, and a second
    such matrix is for any minimums. The floats are the scales themselves, or the units of integer scales.
    Numbers of a single byte are too coarse to train, so they stay.
    """

    rates: ClassVar[Mapping[str, float]] = {"growth": 2e-3, "codes": 3e-3}

    def __init__(self, codes: qplug.Codes) -> None:
        super().__init__()
        format = self._format = codes.format
        self._features = codes.values.shape[1]
        # The parameter takes the place of the values.
        self._start = replace(codes, values=codes.values.new_empty(0))
        group = codes.group or self._features
        padded = functional.pad(codes.indices().float(), (0, -self._features % group))
        self.codes = nn.Parameter(padded.unflatten(1, (-1, group)).contiguous())

        numbers = torch.stack([each for each in (codes.scales, codes.minimums) if each is not None])
        floats, self._integers = numbers, None
        if format.block:
            floats = torch.stack(
                [each for each in (codes.outer_scales, codes.outer_minimums) if each is not None]
            )
            self._integers = format.store_scales(numbers, floats)
        self._floats, self._stored_dtype = floats.float(), floats.dtype
        # Scales that BF16 holds go on doing so, since servers load them in the model's dtype.
        self._dtype = torch.bfloat16 if torch.equal(floats.bfloat16().float(), self._floats) else floats.dtype
        self.growth = nn.Parameter(torch.zeros_like(self._floats))

    def forward(self) -> Tensor:
        scales, *minimums = self._numbers(self._grown(self.exact))[..., None]
        weights = self._values() * scales
        return self._by_row(weights - minimums[0] if minimums else weights)

    def tensors(self) -> Mapping[str, Tensor]:
        floats = self._grown(rounded=True).detach()
        changes: dict[str, Any] = dict(zip(("scales", "minimums"), self._numbers(floats), strict=False))
        if self._format.block:
            changes |= zip(("outer_scales", "outer_minimums"), floats.half(), strict=False)
        return PackedWeight.of(replace(self._start, values=self._by_row(self._values()), **changes)).tensors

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

    def _grown(self, rounded: bool) -> Tensor:
        """The floats in FP32. The gradient passes straight through their rounding."""
        is_trained = self._format.scale_bits > 8 or self._format.block is not None
        grown = self._floats * (self.growth * is_trained).exp()
        if not (rounded and is_trained):
            return grown
        stored = grown.detach().to(self._dtype).to(self._stored_dtype).nan_to_num()
        return stored.float() + (grown - grown.detach())

    def _numbers(self, floats: Tensor) -> Tensor:
        """The scales [1, N, groups], or the scales and the minimums, that these floats make."""
        return floats if self._integers is None else self._format.load_scales(self._integers, floats)

    def _by_row(self, groups: Tensor) -> Tensor:
        rows = groups.flatten(1)
        return rows if rows.shape[1] == self._features else rows[:, : self._features]
