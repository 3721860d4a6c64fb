"""Fuses the work around INT8 layers into their kernels, in diffusers' resnet and transformer blocks."""

from __future__ import annotations

import sys

from torch import nn

from qplug_int8.layers import Int8Layer


def fuse_blocks(model: nn.Module) -> None:
    """Give each known block that holds an INT8 layer a forward that fuses whenever it safely can.

    Only the block's class changes, to a subclass, so its state, copies and checkpoints stay as they were.
    """
    # A model with diffusers' blocks has imported it already, and any other should not have to wait for that.
    if "diffusers.models" not in sys.modules:
        return
    from qplug_int8.fusion.blocks import FUSED_CLASSES

    for name, block in model.named_modules():
        fused_class = FUSED_CLASSES.get(type(block))
        # The model itself is saved under its class.
        if name and fused_class and any(isinstance(layer, Int8Layer) for layer in block.modules()):
            block.__class__ = fused_class
