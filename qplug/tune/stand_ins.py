"""Learns what a backend would make of a layer from a few of its rows, once for all layers of one shape."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable

import torch
from torch import nn

from qplug.compress.replace import PlannedVariant
from qplug.compress.walk import Site, plain_layer, weight_shape
from qplug.layers.label import geometry_of
from qplug.records import Skip
from qplug.run.draft import compress_stand_in

# Layouts pad their rows to a multiple of a number that divides this one.
_STEP = 64


class StandIns:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._made: dict[Hashable, nn.Module] = {}

    def small(self, site: Site, planned: PlannedVariant) -> nn.Module | Skip:
        """Give the compressed layer, with few rows if it is a linear one. Other layers share it."""
        rows = weight_shape(site.module)[0]
        return self._with_rows(site, planned, min(rows, rows % _STEP + _STEP))

    def measure(self, site: Site, planned: PlannedVariant, count: Callable[[nn.Module], int]) -> int:
        """Give what `count` would give for the whole compressed layer. It must grow evenly with the rows."""
        rows, *rest = weight_shape(site.module)
        small = self.small(site, planned)
        assert not isinstance(small, Skip)
        if len(rest) > 1 or rows < 2 * _STEP:
            return count(small)
        larger = self._with_rows(site, planned, rows % _STEP + 2 * _STEP)
        if isinstance(larger, Skip):
            return count(small) * (rows // _STEP)
        return count(small) + (rows // _STEP - 1) * (count(larger) - count(small))

    def _with_rows(self, site: Site, planned: PlannedVariant, rows: int) -> nn.Module | Skip:
        module = site.module
        shape = weight_shape(module)
        is_linear = len(shape) == 2
        key = (
            (planned.resolved.plugin.name, *planned.options.items(), planned.plan.statistics),
            (rows if is_linear else shape[0], *shape[1:], repr(geometry_of(module))),
            (module.weight.dtype, module._parameters.get("bias") is None),
        )
        if key not in self._made:
            weight = plain_layer(module).weight[:rows] if is_linear else None
            made = compress_stand_in(site, planned, self._device, weight)
            # The reason may lie in this layer's own values.
            if isinstance(made, Skip):
                return made
            self._made[key] = made
        return self._made[key]


def sharing_copy(model: nn.Module) -> nn.Module:
    """Copy a model's modules, and none of its parameters or buffers."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
