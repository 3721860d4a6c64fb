"""The hooks of the backend `spqr`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import qplug
from qplug_spqr.options import SpqrOptions

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

# Scales and outliers are halves, and a group's range or an outlier's residual can be several times a weight.
_MAX_WEIGHT = 8192


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("3-bit weights with sparse 16-bit outliers", SpqrOptions, statistics=("hessian",))


@qplug.hookimpl
def qplug_plan_backend(options: SpqrOptions, context: qplug.Context) -> qplug.Plan | qplug.Skip:
    from qplug_kernels.runtime import kernel_obstacle

    if reason := kernel_obstacle(options.kernel, context.device):
        return qplug.Skip(reason)
    if context.calibrated and not context.random_weights:
        return qplug.Plan(options, ("hessian",))
    cause = "the weights are random" if context.random_weights else "there is no calibration data"
    return qplug.Plan(options, notes=(f"rounded without error feedback or activation order, since {cause}",))


@qplug.hookimpl
def qplug_quantize_layer(
    layer: nn.Linear | nn.Conv2d, options: SpqrOptions, statistics: qplug.Statistics | None
) -> nn.Module | qplug.Skip:
    from torch import nn

    from qplug_kernels.spqr.packing import MAX_COLUMNS
    from qplug_spqr.layer import SpqrLinear
    from qplug_spqr.quantizer import quantize_weight

    if not isinstance(layer, nn.Linear):
        return qplug.Skip("linear layers only")
    if layer.weight.numel() == 0:
        return qplug.Skip("no weights")
    if layer.in_features > MAX_COLUMNS:
        return qplug.Skip(f"more than {MAX_COLUMNS} input features")
    if layer.weight.abs().max() > _MAX_WEIGHT:
        return qplug.Skip(f"weights beyond {_MAX_WEIGHT}, which 16-bit scales cannot span")
    packed = quantize_weight(layer.weight, statistics.hessian if statistics else None, options)
    return SpqrLinear(layer, packed, options.kernel)


@qplug.hookimpl
def qplug_load_layer(
    layer: nn.Linear | nn.Conv2d, options: SpqrOptions, tensors: Mapping[str, Tensor]
) -> nn.Module:
    from torch import nn

    from qplug_kernels.spqr.validation import check_packed
    from qplug_spqr.layer import SpqrLinear

    if not isinstance(layer, nn.Linear):
        raise ValueError(f"spqr holds linear layers only, not {layer}")
    stored = dict(tensors)
    bias = stored.pop("bias", None)
    packed = check_packed(layer.out_features, layer.in_features, stored)
    return SpqrLinear(layer, packed.with_layout(options.layout), options.kernel, bias)


@qplug.hookimpl
def qplug_make_bench_layer(
    case: Mapping[str, str | int | float],
    options: SpqrOptions,
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
) -> nn.Module:
    from torch import nn

    from qplug_kernels.spqr.synthetic import random_packed
    from qplug_spqr.layer import SpqrLinear
    from qplug_spqr.layer_files import read_layer_file

    if "path" in case:
        path = case.get("ptcsr_path", case["path"]) if options.layout == "ptcsr" else case["path"]
        packed = read_layer_file(str(path), device)
    else:
        packed = random_packed(
            int(case["n"]), int(case["k"]), float(case["outliers"]), seed=seed, device=device
        )
    layer = nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta", dtype=dtype)
    return SpqrLinear(layer, packed.with_layout(options.layout), options.kernel).eval()
