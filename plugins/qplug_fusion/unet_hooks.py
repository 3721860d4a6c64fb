"""The entry point that fuses diffusers' resnet and transformer blocks."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_fuse_model(model: nn.Module) -> None:
    """Give each known block that holds a fusable layer a forward that fuses whenever it safely can.

    Only the block's class changes, to a subclass, so its state, copies and checkpoints stay as they were.
    """
    # A model with diffusers' blocks has imported it already, and any other should not have to wait for that.
    if "diffusers.models" not in sys.modules:
        return
    from qplug_fusion.unet import FUSED_CLASSES

    for name, block in model.named_modules():
        fused_class = FUSED_CLASSES.get(type(block))
        # The model itself is saved under its class.
        if name and fused_class and any(getattr(layer, "fusable", False) for layer in block.modules()):
            block.__class__ = fused_class
