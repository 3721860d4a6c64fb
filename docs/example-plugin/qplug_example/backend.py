"""The backend `example`, which rounds the weights of linear layers to a few bits.

qplug imports this module just to list the backends, so torch is imported only inside the hooks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Options:
    bits: int = field(default=8, metadata={"help": "from 2 to 8; each weight still takes a byte"})

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be from 2 to 8, not {self.bits}")


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend(summary="an example: rounded weights, with a scale for each row", options=Options)


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear | nn.Conv2d, options: Options) -> nn.Module | qplug.Skip:
    from qplug_example.layer import RoundedLinear, round_weight

    if layer.weight.ndim != 2:
        return qplug.Skip("linear layers only")
    return RoundedLinear(layer, round_weight(layer.weight, options.bits))


@qplug.hookimpl
def qplug_load_layer(layer: nn.Linear, tensors: Mapping[str, Tensor]) -> nn.Module:
    from qplug_example.layer import RoundedLinear

    shapes = {name: tensor.shape for name, tensor in tensors.items() if name != "bias"}
    if shapes != {"codes": layer.weight.shape, "scale": (layer.out_features, 1)}:
        raise ValueError(f"the tensors {shapes} do not fit {layer}")
    return RoundedLinear(layer, tensors)
