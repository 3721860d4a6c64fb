"""The hooks that make a backend of any weight format."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import qplug
from qplug_weight_only.options import Options

if TYPE_CHECKING:
    from torch import Tensor, nn

# An FP16 scale is about a group's largest weight over the largest level, and error feedback can raise that.
_MAX_SCALE = 2**14


@dataclass(frozen=True)
class WeightOnlyBackend:
    """A backend for one format, which its options may change.

    `fallback` is the format of a layer whose width the format's blocks do not divide.
    """

    summary: str
    format: qplug.WeightFormat
    options: type[Options] = Options
    fallback: qplug.WeightFormat | None = None

    def format_for(self, options: Options, features: int) -> qplug.WeightFormat:
        """The format of a layer of this width."""
        format = options.apply(self.format, features)
        return self.fallback if self.fallback and features % (format.block or 1) else format

    @qplug.hookimpl
    def qplug_describe_backend(self) -> qplug.Backend:
        return qplug.Backend(self.summary, self.options, statistics=("hessian",))

    @qplug.hookimpl
    def qplug_plan_backend(self, options: Options, context: qplug.Context) -> qplug.Plan | qplug.Skip:
        from qplug_weight_only.layer import kernel_refusal

        if reason := kernel_refusal(options.apply(self.format), options.kernel, context.device):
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
        self, layer: nn.Linear | nn.Conv2d, options: Options, statistics: qplug.Statistics | None
    ) -> nn.Module | qplug.Skip:
        from torch import nn

        from qplug_weight_only.layer import WeightOnlyLinear

        if not isinstance(layer, nn.Linear):
            return qplug.Skip("linear layers only")
        format = self.format_for(options, layer.in_features)
        if refusal := _range_refusal(layer.weight, format):
            return refusal
        return WeightOnlyLinear.from_codes(
            layer, qplug.round_weight(layer.weight, format, statistics), options.kernel
        )

    @qplug.hookimpl
    def qplug_quantize_layers(
        self, layers: Sequence[nn.Linear], options: Options, statistics: qplug.Statistics | None
    ) -> list[nn.Module] | None:
        import torch

        from qplug_weight_only.layer import WeightOnlyLinear

        format = self.format_for(options, layers[0].in_features)
        weights = torch.stack([layer.weight for layer in layers])
        if _range_refusal(weights, format):
            return None
        packed = _pack_each(qplug.round_weight(weights, format, statistics))
        return [
            WeightOnlyLinear(layer, tensors, format, options.kernel)
            for layer, tensors in zip(layers, packed, strict=True)
        ]

    @qplug.hookimpl
    def qplug_load_layer(
        self, layer: nn.Linear | nn.Conv2d, options: Options, tensors: Mapping[str, Tensor]
    ) -> nn.Module:
        from torch import nn

        from qplug_weight_only.layer import WeightOnlyLinear

        if not isinstance(layer, nn.Linear):
            raise ValueError(f"this backend holds linear layers only, not {layer}")
        loaded = WeightOnlyLinear(layer, tensors, self.format_for(options, layer.in_features), options.kernel)
        loaded.packed.check()
        return loaded

    @qplug.hookimpl
    def qplug_make_trainable(self, layer: nn.Module) -> qplug.Trainable | None:
        from qplug_weight_only.layer import WeightOnlyLinear
        from qplug_weight_only.trainable import TrainableCodes

        return TrainableCodes(layer.export_codes()) if isinstance(layer, WeightOnlyLinear) else None


def _range_refusal(weight: Tensor, format: qplug.WeightFormat) -> qplug.Skip | None:
    # A minimum is about as large as the weights themselves.
    limit = _MAX_SCALE * (1 if format.minimums else max(map(abs, format.levels)))
    if (format.scales == "fp16" or format.block) and max(abs(float(end)) for end in weight.aminmax()) > limit:
        return qplug.Skip(f"weights beyond {limit:g}, which 16-bit scales cannot span")
    return None


def _pack_each(codes: qplug.Codes) -> list[Mapping[str, Tensor]]:
    """Turn stacked codes [E, N, K] into the stored tensors of E layers, which share no memory."""
    from qplug_kernels.weight_only.layout import BAND
    from qplug_weight_only.packed import PackedWeight

    count, outputs, _ = codes.values.shape
    if outputs % BAND:
        return [PackedWeight.of(codes.map_rows(operator.itemgetter(index))).tensors for index in range(count)]
    # Where no band holds rows of two layers, they can be packed as one tall weight.
    tall = PackedWeight.of(codes.map_rows(lambda tensor: tensor.flatten(0, 1))).tensors
    pieces = zip(*(tensor.chunk(count) for tensor in tall.values()), strict=True)
    return [{name: piece.clone() for name, piece in zip(tall, own, strict=True)} for own in pieces]
