"""Turns a pickled layer of release 0.1, which knew no formats, into a weight-only layer."""

from typing import Any

import qplug
from qplug_kernels.weight_only.layout import TILE_FEATURES
from qplug_weight_only.layer import WeightOnlyLinear


class Int4Linear(WeightOnlyLinear):
    def __setstate__(self, state: dict[str, Any]) -> None:
        tiles, groups = (state["_buffers"][name].shape[1] for name in ("codes", "scales"))
        self.__class__ = WeightOnlyLinear  # type: ignore[assignment]
        self.__setstate__(
            state | {"format": qplug.WeightFormat(range(-8, 8), tiles * TILE_FEATURES // groups)}
        )
