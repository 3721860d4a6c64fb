"""The hooks that `dense` and `sparse` share. The type of the options tells the two apart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import qplug
from qplug_int8.options import DenseOptions, SparseOptions, plan

if TYPE_CHECKING:
    from torch import Tensor, nn


@qplug.hookimpl
def qplug_plan_backend(options: DenseOptions, context: qplug.Context) -> qplug.Plan | qplug.Skip:
    return plan(options, context)


@qplug.hookimpl
def qplug_quantize_layer(
    layer: nn.Linear | nn.Conv2d, name: str, options: DenseOptions, statistics: qplug.Statistics | None
) -> nn.Module | qplug.Skip:
    from qplug_int8.layers import build_layer, unsupported
    from qplug_int8.quantizer import quantize_weight, with_corrected_bias

    if reason := unsupported(layer):
        return qplug.Skip(reason)
    if any(fnmatchcase(name, glob) for glob in (options.unsmoothed or "").split("+") if glob):
        options = replace(options, smooth=False)
    statistics = statistics or qplug.Statistics()
    weights = quantize_weight(layer.weight, options, statistics)
    if (
        layer.weight.ndim == 4
        and layer.bias is not None
        and statistics.mean is not None
        and not weights.sparse
    ):
        weights = with_corrected_bias(weights, layer.weight, layer.bias, statistics.mean)
    return build_layer(layer, weights, options)


@qplug.hookimpl
def qplug_load_layer(
    layer: nn.Linear | nn.Conv2d, options: DenseOptions, tensors: Mapping[str, Tensor]
) -> nn.Module:
    from qplug_int8.layers import build_layer, read_weights
    from qplug_int8.prerotated import SIGNS, PrerotatedLinear
    from qplug_kernels.int8.dispatch import obstacle

    plain = {name: tensor for name, tensor in tensors.items() if name != SIGNS}
    weights = read_weights(layer, plain, isinstance(options, SparseOptions))
    # A checkpoint loads anywhere, whichever kernel it was made with.
    kernel = "auto" if obstacle(options.kernel, weights.values.device) else options.kernel
    built = build_layer(layer, weights, replace(options, kernel=kernel))
    return PrerotatedLinear(built, tensors[SIGNS]) if SIGNS in tensors else built


@qplug.hookimpl
def qplug_finalize_model(model: nn.Module, options: DenseOptions) -> None:
    if options.attention == "int8":
        from qplug_int8.attention import round_attention

        round_attention(model)


@qplug.hookimpl
def qplug_make_trainable(layer: nn.Module) -> qplug.Trainable | None:
    from qplug_int8.layers import Int8Conv2d, Int8Linear
    from qplug_int8.prerotated import PrerotatedLinear
    from qplug_int8.trainable import TrainableInt8

    if not isinstance(layer, Int8Linear | Int8Conv2d) or isinstance(layer, PrerotatedLinear):
        return None
    return TrainableInt8(layer.int8_weights(), layer.weight.shape)
