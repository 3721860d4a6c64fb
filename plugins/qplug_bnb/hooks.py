"""The hooks of the `bnb` backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Options:
    kind: Literal["int8", "nf4", "fp4"] = field(default="int8", metadata={"help": "the weights' format"})
    threshold: float = field(
        default=6.0, metadata={"help": "int8: input features this large are multiplied as floats; 0 for none"}
    )

    def __post_init__(self) -> None:
        if not 0 <= self.threshold < float("inf"):
            raise ValueError(f"threshold must be 0 or a finite positive number, not {self.threshold}")


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend(
        summary="bitsandbytes: LLM.int8(), NF4 or FP4 linear layers",
        options=Options,
        requires=(qplug.Requirement("bitsandbytes", "pip install bitsandbytes"),),
    )


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear | nn.Conv2d, options: Options) -> nn.Module | qplug.Skip:
    from torch import nn

    from qplug_bnb import four_bit, int8

    if not isinstance(layer, nn.Linear):
        return qplug.Skip("bitsandbytes has no convolutions")
    if options.kind == "int8":
        return int8.quantize(layer, options.threshold)
    return four_bit.quantize(layer, options.kind)


@qplug.hookimpl
def qplug_load_layer(layer: nn.Linear, options: Options, tensors: Mapping[str, Tensor]) -> nn.Module:
    from qplug_bnb import four_bit, int8

    if options.kind == "int8":
        return int8.Int8Linear(layer, tensors, options.threshold)
    return four_bit.FourBitLinear(layer, tensors, options.kind)
