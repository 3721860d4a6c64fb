"""The entry point that fuses any repeated block, from a record of its own `forward`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_fuse_model(model: nn.Module) -> None:
    from qplug_fusion.traced.classes import fuse_blocks

    fuse_blocks(model)
