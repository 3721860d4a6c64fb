"""The label on a compressed layer that says what made it, so that it can be saved and rebuilt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qplug.options import option_names, spell_value

_ATTRIBUTE = "_qplug_origin"


@dataclass(frozen=True)
class Origin:
    """A backend, its settled options as a user would type them, and the float weight that it was given."""

    backend: str
    options: Mapping[str, str]
    shape: tuple[int, ...]
    dtype: torch.dtype


def spell_options(options: Any) -> dict[str, str]:
    """A backend's options as text. An empty string cannot be typed, so it is left to the default."""
    names = [] if options is None else option_names(type(options))
    return {name: text for name in names if (text := spell_value(getattr(options, name)))}


def set_origin(module: nn.Module, origin: Origin) -> None:
    vars(module)[_ATTRIBUTE] = origin


def origin_of(module: nn.Module) -> Origin | None:
    """`None` unless qplug put this module in a layer's place."""
    origin: Origin | None = vars(module).get(_ATTRIBUTE)
    return origin


def compressed_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Origin]]:
    for name, module in model.named_modules():
        if (origin := origin_of(module)) is not None:
            yield name, module, origin
