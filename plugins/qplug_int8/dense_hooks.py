"""The entry point of the `dense` backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug
from qplug_int8.layer_hooks import (
    qplug_finalize_model,
    qplug_load_layer,
    qplug_make_trainable,
    qplug_plan_backend,
    qplug_quantize_layer,
)
from qplug_int8.options import DenseOptions

if TYPE_CHECKING:
    from torch import nn

__all__ = [
    "qplug_adopt_codes",
    "qplug_describe_backend",
    "qplug_finalize_model",
    "qplug_load_layer",
    "qplug_make_trainable",
    "qplug_plan_backend",
    "qplug_quantize_layer",
]


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("INT8 weights and activations", DenseOptions, statistics=("amax",))


@qplug.hookimpl
def qplug_adopt_codes(layer: nn.Linear, codes: qplug.Codes) -> tuple[str, nn.Module] | None:
    format = codes.format
    is_plain = not format.zero_point and codes.input_scale is None and codes.input_order is None
    if not (codes.rounds_inputs and is_plain and format.levels == range(-128, 128) and format.group is None):
        return None
    from qplug_int8.adoption import adopt

    return adopt(layer, codes)
