"""The entry point of the `fp8` backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("FP8 (E4M3) weights and activations, scaled by row, on torch._scaled_mm")


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear) -> nn.Module | qplug.Skip:
    from qplug_fp8.layer import Fp8Linear

    return Fp8Linear.from_float(layer) if layer.weight.ndim == 2 else qplug.Skip("linear layers only")


@qplug.hookimpl
def qplug_load_layer(layer: nn.Linear, tensors: Mapping[str, Tensor]) -> nn.Module:
    from qplug_fp8.layer import Fp8Linear

    return Fp8Linear.from_saved(layer, tensors)
