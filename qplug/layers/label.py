"""The label on a compressed layer says what made it, so that it can be saved and rebuilt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qplug.variants.options import option_names, spell_value

CONV_GEOMETRY = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    *("padding_mode", "transposed", "output_padding", "_reversed_padding_repeated_twice"),
)
# Among a label's options this marks a layer that was read from another tool's checkpoint. It is no option of
# the backend's, and stands there so that saves and pickles keep it.
READ = "qplug.read"
_ATTRIBUTE = "_qplug_origin"  # Pickled models hold this name, and those of the label's fields.


@dataclass(frozen=True)
class LayerLabel:
    """Names a backend and its settled options, as a user would type them, and describes the float layer."""

    backend: str
    options: Mapping[str, str]
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_bias: bool
    geometry: Mapping[str, Any]

    @property
    def is_read(self) -> bool:
        """Whether the codes are another tool's. With no float original, they are what variants start from."""
        return READ in self.options

    @staticmethod
    def of(layer: nn.Linear | nn.Conv2d, backend: str, options: Mapping[str, str]) -> LayerLabel:
        weight = layer.weight
        geometry = geometry_of(layer)
        return LayerLabel(
            backend, options, tuple(weight.shape), weight.dtype, layer.bias is not None, geometry
        )

    def meta_layer(self) -> nn.Linear | nn.Conv2d:
        """Make the float layer, without its values."""
        weight = torch.empty(self.shape, dtype=self.dtype, device="meta")
        bias = nn.Parameter(weight.new_empty(self.shape[0])) if self.has_bias else None
        return make_layer(nn.Parameter(weight), bias, self.geometry)


def geometry_of(layer: nn.Module) -> dict[str, Any]:
    """Give a convolution's stride, padding and so on. The weight's shape says all about other layers."""
    return {name: getattr(layer, name) for name in CONV_GEOMETRY} if isinstance(layer, nn.Conv2d) else {}


def make_layer(
    weight: nn.Parameter, bias: nn.Parameter | None, geometry: Mapping[str, Any]
) -> nn.Linear | nn.Conv2d:
    layer: nn.Linear | nn.Conv2d
    if geometry:
        layer = nn.Conv2d(1, 1, 1, device="meta")
    else:
        # Its own initializer draws weights, which for ten thousand experts takes seconds even on meta.
        layer = object.__new__(nn.Linear)
        nn.Module.__init__(layer)
    vars(layer).update(geometry or {"out_features": weight.shape[0], "in_features": weight.shape[1]})
    layer.register_parameter("weight", weight)
    layer.register_parameter("bias", bias)
    return layer


def spell_options(options: Any) -> dict[str, str]:
    """Spell a backend's options as text. An empty string cannot be typed, so it is left to the default."""
    names = [] if options is None else option_names(type(options))
    return {name: text for name in names if (text := spell_value(getattr(options, name)))}


def set_label(module: nn.Module, label: LayerLabel) -> None:
    """The module holds the label as plain data, so that its pickle names no class for it."""
    vars(module)[_ATTRIBUTE] = dict(vars(label))


def label_of(module: nn.Module) -> LayerLabel | None:
    """Give the module's label, which is `None` unless qplug put the module in a layer's place."""
    held = vars(module).get(_ATTRIBUTE)
    # Old pickles hold the label itself.
    return LayerLabel(**held) if isinstance(held, dict) else held


def compressed_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, LayerLabel]]:
    for name, module in model.named_modules():
        if (label := label_of(module)) is not None:
            yield name, module, label
