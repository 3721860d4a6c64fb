"""The options of `dense` and `sparse`, and how their automatic values are settled."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import qplug


@dataclass(frozen=True)
class DenseOptions:
    kernel: Literal["auto", "sm90", "sm80", "cpu", "reference"] = field(
        default="auto", metadata={"help": "the implementation; auto picks it by device"}
    )
    smooth: Literal["auto"] | bool = field(
        default="auto",
        metadata={"help": "move activation outliers into the weights; auto does, given calibration data"},
    )
    unsmoothed: str | None = field(
        default=None, metadata={"help": "layers that are never smoothed: globs joined by +"}
    )
    rotate: Literal["auto"] | bool = field(
        default="auto",
        metadata={"help": "spread outliers over 64 inputs; auto does where it helps"},
    )
    fuse: bool = field(default=True, metadata={"help": "on a GPU, fold norms and additions into the kernels"})
    attention: Literal["float", "int8"] = field(
        default="float", metadata={"help": "int8 also rounds attention over 1,024 tokens or more, on Hopper"}
    )


@dataclass(frozen=True)
class SparseOptions(DenseOptions):
    prune: Literal["auto", "magnitude", "sparsegpt"] = field(
        default="auto",
        metadata={"help": "auto is sparsegpt, given calibration data and trained weights"},
    )


def plan(options: DenseOptions, context: qplug.Context) -> qplug.Plan | qplug.Skip:
    """`kernel` stays as it was given, since the options are saved and the device may change."""
    from qplug_kernels.int8.dispatch import obstacle

    if reason := obstacle(options.kernel, context.device):
        return qplug.Skip(reason)
    if options.smooth is True and not context.calibrated:
        return qplug.Skip("smooth=true needs calibration data; pass some, or use smooth=false")
    options = replace(options, smooth=context.calibrated and options.smooth is not False)
    smoothing = qplug.Plan(options, ("amax",) if options.smooth else ())
    if not isinstance(options, SparseOptions) or options.prune == "magnitude":
        return smoothing

    if options.prune == "auto" and (context.random_weights or not context.calibrated):
        cause = "the weights are random" if context.random_weights else "there is no calibration data"
        note = f"pruned by magnitude, since {cause}"
        return qplug.Plan(replace(options, prune="magnitude"), smoothing.statistics, (note,))
    if not context.calibrated:
        return qplug.Skip("prune=sparsegpt needs calibration data; pass some, or use prune=magnitude")
    return qplug.Plan(replace(options, prune="sparsegpt"), (*smoothing.statistics, "hessian"))
