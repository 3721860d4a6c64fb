"""The options of `bsr`, and how their automatic values are settled."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import qplug


@dataclass(frozen=True)
class BsrOptions:
    block: Literal[16, 32, 64, 128] = field(default=64, metadata={"help": "the side of a square block"})
    sparsity: float | Literal["keep"] = field(
        default=0.8,
        metadata={"help": "the share of each layer's blocks to prune; keep only packs the zero blocks"},
    )
    prune: Literal["auto", "magnitude", "output"] = field(
        default="auto",
        metadata={
            "help": "how blocks are ranked; auto is output, given calibration data and trained weights"
        },
    )
    kernel: Literal["auto", "sparse", "sm90", "sm80", "torch", "reference"] = field(
        default="auto",
        metadata={
            "help": "auto runs dense where that is faster, sparse never does, and torch is torch's BSR"
        },
    )

    def __post_init__(self) -> None:
        if self.sparsity != "keep" and not 0 <= self.sparsity <= 1:
            raise ValueError(f"sparsity must be keep or from 0 to 1 (0.8 for 80%), not {self.sparsity:g}")
        if self.sparsity == "keep" and self.prune != "auto":
            raise ValueError(f"sparsity=keep prunes nothing, so leave out prune={self.prune}")


def plan(options: BsrOptions, context: qplug.Context) -> qplug.Plan | qplug.Skip:
    """`kernel` stays as it was given, since the options are saved and the device may change."""
    from qplug_kernels.bsr.dispatch import obstacle

    if reason := obstacle(options.kernel, context.device, context.dtype):
        return qplug.Skip(reason)
    if options.sparsity == "keep" or options.prune == "magnitude":
        return qplug.Plan(options)
    if options.prune == "auto" and (context.random_weights or not context.calibrated):
        cause = "the weights are random" if context.random_weights else "there is no calibration data"
        return qplug.Plan(replace(options, prune="magnitude"), notes=(f"pruned by magnitude, since {cause}",))
    if not context.calibrated:
        return qplug.Skip("prune=output needs calibration data; pass some, or use prune=magnitude")
    return qplug.Plan(replace(options, prune="output"), ("hessian",))
