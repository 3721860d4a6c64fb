"""The entry point of the `fp8` backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qplug_fp8.layer import BlockFp8Linear, Fp8Linear


@dataclass(frozen=True)
class Options:
    block: Literal[128] | None = field(
        default=None, metadata={"help": "a scale for each square of this size; none gives one to each row"}
    )


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("FP8 (E4M3) weights and activations, scaled by row or by block", Options)


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear, options: Options) -> nn.Module | qplug.Skip:
    return (
        layer_class(options).from_float(layer) if layer.weight.ndim == 2 else qplug.Skip("linear layers only")
    )


@qplug.hookimpl
def qplug_load_layer(layer: nn.Linear, options: Options, tensors: Mapping[str, Tensor]) -> nn.Module:
    return layer_class(options).from_saved(layer, tensors)


def layer_class(options: Options) -> type[Fp8Linear | BlockFp8Linear]:
    from qplug_fp8.layer import BlockFp8Linear, Fp8Linear

    return BlockFp8Linear if options.block else Fp8Linear
