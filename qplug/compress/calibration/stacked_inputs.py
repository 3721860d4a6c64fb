"""Sums up the inputs of one projection of several experts, side by side."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn import functional

from qplug.compress.calibration.drift import bounded
from qplug.compress.calibration.observer import (
    add_outer_products,
    mirrored,
    nonfinite_input,
    signatures,
    weight_amax,
)
from qplug.records import StatisticName, Statistics


class StackedInputs:
    """Gives each expert the statistics that an `Observer` would, with a few launches for all of them."""

    def __init__(self, experts: int, wanted: Collection[StatisticName]) -> None:
        self._experts, self._wanted = experts, wanted
        self._signatures: list[Tensor] = []
        self._drift: Tensor | None = None

    def add(self, inputs: Tensor, is_padding: Tensor) -> None:
        """Take rows [E, R, K] of the first E experts, but for those that `is_padding` [E, R] marks."""
        rows = inputs.masked_fill(is_padding[..., None], 0).float()
        count, _, width = rows.shape
        if not self._signatures:
            self._amax, self._total = rows.new_zeros(2, self._experts, width)
            self._rows = rows.new_zeros(self._experts, 1, dtype=torch.long)
            self._upper = rows.new_zeros(self._experts, width, width) if "hessian" in self._wanted else None
        self._amax[:count].clamp_(min=torch.maximum(rows.amax(1), -rows.amin(1)))
        self._total[:count] += rows.sum(1)
        self._rows[:count] += (~is_padding).sum(1, keepdim=True)
        marks = signatures(rows, -1).view_as(is_padding).masked_fill_(is_padding, math.inf)
        self._signatures.append(functional.pad(marks, (0, 0, 0, self._experts - count), value=math.inf))
        if self._upper is not None:
            add_outer_products(self._upper[:count], rows)

    def add_drift(self, inputs: Tensor, errors: Tensor, is_first_half: Tensor) -> None:
        """Take the FP32 errors [E, R, N] that go with the rows last added. They are zero for padding."""
        if self._drift is None:
            self._drift = errors.new_zeros(2, self._experts, inputs.shape[-1], errors.shape[-1])
        inputs = inputs.float()
        errors = bounded(errors, inputs)
        for sums, is_own in zip(self._drift, (is_first_half, ~is_first_half), strict=True):
            if is_own.any():
                sums[: len(inputs)].baddbmm_(inputs.mul(is_own[..., None]).mT, errors)

    def take(self, index: int, name: str, layer: nn.Module) -> Statistics:
        """Give the statistics of the expert at `index`, for its `layer`. Add nothing afterwards."""
        samples, is_finite = self._on_host[index]
        if not is_finite:
            raise nonfinite_input(name)
        with_amax = "amax" in self._wanted
        # A backend may keep these vectors, and a view would count as the whole stack in its layer's bytes.
        return Statistics(
            amax=self._amax[index].clone() if with_amax else None,
            weight_amax=weight_amax(layer) if with_amax else None,
            mean=self._total[index] / self._rows[index] if with_amax else None,
            hessian=None if self._hessians is None else self._hessians[index],
            samples=samples,
            drift=None if self._drifts is None else self._drifts[:, index],
        )

    @functools.cached_property
    def _on_host(self) -> list[list[int]]:
        """For each expert, the number of different rows and whether all were finite."""
        marks = torch.cat(self._signatures, 1).sort().values
        is_new = functional.pad(marks[:, 1:] != marks[:, :-1], (1, 0), value=True) & marks.isfinite()
        return torch.stack([is_new.sum(1), self._amax.isfinite().all(1).long()], 1).tolist()

    @functools.cached_property
    def _drifts(self) -> Tensor | None:
        return None if self._drift is None else self._drift.mul_(2 / self._rows[..., None])

    @functools.cached_property
    def _hessians(self) -> Tensor | None:
        return None if self._upper is None else mirrored(self._upper.mul_(2 / self._rows[..., None]))
