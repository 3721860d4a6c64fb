"""The entry point that fuses any repeated block or decoding step, from what its own `forward` does."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_fuse_model(model: nn.Module) -> None:
    from qplug_fusion.traced.chains.step import fuse_step
    from qplug_fusion.traced.classes import fuse_blocks

    (fuse_step if "qplug_runs_steps" in vars(model) else fuse_blocks)(model)
