"""The hooks of the backend `int4`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn

# A scale is an FP16 number of about an eighth of its group's largest weight, and error feedback can raise it.
_MAX_WEIGHT = 2**17


@dataclass(frozen=True)
class Options:
    group: Literal[128, 64, 32] = field(
        default=128,
        metadata={"help": "weights that share a scale; fewer in a layer that this does not divide"},
    )
    method: Literal["auto", "gptq", "nearest"] = field(
        default="auto", metadata={"help": "auto is gptq, given calibration data"}
    )
    kernel: Literal["auto", "sm90", "sm80", "cpu", "reference"] = field(
        default="auto", metadata={"help": "the implementation; auto picks it by device"}
    )


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("4-bit weights in groups, 16-bit activations", Options, statistics=("hessian",))


@qplug.hookimpl
def qplug_plan_backend(options: Options, context: qplug.Context) -> qplug.Plan | qplug.Skip:
    from qplug_kernels.cpu_support import cpu_kernel_obstacle
    from qplug_kernels.int4 import cpu
    from qplug_kernels.runtime import kernel_obstacle

    if options.kernel == "cpu" and (reason := cpu_kernel_obstacle(context.device, cpu.obstacle)):
        return qplug.Skip(reason)
    if reason := kernel_obstacle(options.kernel, context.device):
        return qplug.Skip(reason)
    if options.method == "nearest":
        return qplug.Plan(options)
    if context.calibrated:
        return qplug.Plan(replace(options, method="gptq"), ("hessian",))
    if options.method == "gptq":
        return qplug.Skip("method=gptq needs calibration data; pass some, or use method=nearest")
    note = "rounded to the nearest code, since there is no calibration data"
    return qplug.Plan(replace(options, method="nearest"), notes=(note,))


@qplug.hookimpl
def qplug_quantize_layer(
    layer: nn.Linear | nn.Conv2d, options: Options, statistics: qplug.Statistics | None
) -> nn.Module | qplug.Skip:
    from torch import nn

    from qplug_int4.layer import Int4Linear
    from qplug_int4.quantizer import quantize_weight

    if not isinstance(layer, nn.Linear):
        return qplug.Skip("linear layers only")
    if max(abs(float(end)) for end in layer.weight.aminmax()) > _MAX_WEIGHT:
        return qplug.Skip(f"weights beyond {_MAX_WEIGHT}, which 16-bit scales cannot span")
    weight = quantize_weight(layer.weight, statistics or qplug.Statistics(), options.group)
    return Int4Linear(layer, {"codes": weight.codes, "scales": weight.scales}, options.kernel)


@qplug.hookimpl
def qplug_load_layer(
    layer: nn.Linear | nn.Conv2d, options: Options, tensors: Mapping[str, Tensor]
) -> nn.Module:
    from torch import nn

    from qplug_int4.layer import Int4Linear

    if not isinstance(layer, nn.Linear):
        raise ValueError(f"int4 holds linear layers only, not {layer}")
    if (found := tensors.keys() - {"bias"}) != {"codes", "scales"}:
        raise ValueError(f"expected the tensors codes and scales, but found {sorted(found)}")
    loaded = Int4Linear(layer, tensors, options.kernel)
    loaded.int4_weight.check()
    return loaded


@qplug.hookimpl
def qplug_make_trainable(layer: nn.Module) -> qplug.Trainable | None:
    from qplug_int4.layer import Int4Linear
    from qplug_int4.trainable import TrainableInt4

    return TrainableInt4(layer.int4_weight) if isinstance(layer, Int4Linear) else None
