"""The entry point that gives the decode loop the built-in families."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_build_decoder(model: nn.Module, capture: qplug.Capture) -> qplug.Decoder | qplug.Skip | None:
    from qplug_fusion.language.family import Family

    name = type(model).__module__.rpartition(".modeling_")[2]
    description = f"qplug_fusion.language.families.{name}"
    if not name.isidentifier() or importlib.util.find_spec(description) is None:
        return None
    module = f"transformers.models.{name}.modeling_{name}"
    return Family(module, importlib.import_module(description).describe).qplug_build_decoder(model, capture)
