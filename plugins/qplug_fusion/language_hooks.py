"""The entry point that gives the decode loop Llama and its kin."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_build_decoder(model: nn.Module, capture: qplug.Capture) -> qplug.Decoder | qplug.Skip | None:
    from qplug_fusion.language.decoder import build_decoder
    from qplug_fusion.language.families import read_model

    parts = read_model(model)
    return parts if parts is None or isinstance(parts, qplug.Skip) else build_decoder(parts, capture)
