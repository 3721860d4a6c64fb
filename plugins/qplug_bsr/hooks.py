"""The hooks of `bsr`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import qplug
from qplug_bsr.options import BsrOptions, plan

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qplug_bsr.layer import BsrLinear


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("block-sparse 16-bit weights", BsrOptions, statistics=("hessian",))


@qplug.hookimpl
def qplug_plan_backend(options: BsrOptions, context: qplug.Context) -> qplug.Plan | qplug.Skip:
    return plan(options, context)


@qplug.hookimpl
def qplug_quantize_layer(
    layer: nn.Linear | nn.Conv2d, options: BsrOptions, statistics: qplug.Statistics | None
) -> nn.Module | qplug.Skip:
    from torch import nn

    from qplug_bsr.layer import BsrLinear
    from qplug_bsr.pruning import blocks_to_keep
    from qplug_kernels.bsr.weight import BsrWeight

    if not isinstance(layer, nn.Linear):
        return qplug.Skip("linear layers only")
    if layer.weight.numel() == 0:
        return qplug.Skip("no weights")
    mask = None
    if options.sparsity != "keep":
        hessian = statistics.hessian if statistics else None
        mask = blocks_to_keep(layer.weight, options.block, options.sparsity, hessian)
    return BsrLinear(layer, BsrWeight.from_dense(layer.weight, options.block, mask), options.kernel)


@qplug.hookimpl
def qplug_load_layer(
    layer: nn.Linear | nn.Conv2d, options: BsrOptions, tensors: Mapping[str, Tensor]
) -> nn.Module:
    from torch import nn

    from qplug_bsr.layer import BsrLinear, read_weight
    from qplug_kernels.bsr.dispatch import obstacle

    if not isinstance(layer, nn.Linear):
        raise ValueError(f"bsr holds linear layers only, not {layer}")
    weight = read_weight(layer, tensors, options.block)
    # A checkpoint loads anywhere, whichever kernel it was made with.
    unfit = obstacle(options.kernel, weight.values.device, layer.weight.dtype)
    return BsrLinear(layer, weight, "sparse" if unfit else options.kernel, tensors.get("bias"))


@qplug.hookimpl
def qplug_make_trainable(layer: BsrLinear) -> qplug.Trainable | qplug.Skip:
    from qplug_bsr.trainable import TrainableBsr

    return TrainableBsr(layer.packed) if len(layer.values) else qplug.Skip("they have no blocks left")
