"""The entry point of the `float` backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Options:
    dtype: Literal["float16", "bfloat16", "float32"] | None = field(
        default=None, metadata={"help": "store and run the layers in this type; none keeps the model's"}
    )
    channels_last: bool = field(default=False, metadata={"help": "lay out every convolution channels last"})


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("a control: no compression", Options)


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear | nn.Conv2d, options: Options) -> nn.Module | qplug.Skip:
    from qplug_float.layers import convert

    return convert(layer, options.dtype, options.channels_last)


@qplug.hookimpl
def qplug_load_layer(
    layer: nn.Linear | nn.Conv2d, options: Options, tensors: Mapping[str, Tensor]
) -> nn.Module:
    from qplug_float.layers import restore

    return restore(layer, tensors, options.channels_last)


@qplug.hookimpl
def qplug_finalize_model(model: nn.Module, options: Options) -> None:
    from qplug_float.layers import make_channels_last

    if options.channels_last:
        make_channels_last(model)
