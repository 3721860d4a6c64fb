"""The hooks that make a backend of any weight format."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn

GROUPS = (128, 64, 32)
# An FP16 scale is about a group's largest weight over the largest level, and error feedback can raise that.
_MAX_SCALE = 2**14


@dataclass(frozen=True)
class Options:
    method: Literal["auto", "gptq", "nearest"] = field(
        default="auto", metadata={"help": "auto is gptq, given calibration data"}
    )
    kernel: Literal["auto", "sm90", "sm80", "cpu", "reference"] = field(
        default="auto", metadata={"help": "the implementation; auto picks it by device"}
    )


@dataclass(frozen=True)
class _Group:
    group: Literal[128, 64, 32] = field(
        default=128,
        metadata={"help": "weights that share a scale; fewer in a layer that this does not divide"},
    )


@dataclass(frozen=True)
class GroupOptions(Options, _Group):
    """Adds the option `group`, which is listed first."""


@dataclass(frozen=True)
class WeightOnlyBackend:
    """A backend for one format. With `has_group_option`, users choose the group in place of the format's."""

    summary: str
    format: qplug.WeightFormat
    has_group_option: bool = False

    @qplug.hookimpl
    def qplug_describe_backend(self) -> qplug.Backend:
        options = GroupOptions if self.has_group_option else Options
        return qplug.Backend(self.summary, options, statistics=("hessian",))

    @qplug.hookimpl
    def qplug_plan_backend(self, options: Options, context: qplug.Context) -> qplug.Plan | qplug.Skip:
        from qplug_weight_only.layer import kernel_refusal

        if reason := kernel_refusal(self._format(options, GROUPS[0]), options.kernel, context.device):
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
        format = self._format(options, layer.in_features)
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

        format = self._format(options, layers[0].in_features)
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
        loaded = WeightOnlyLinear(layer, tensors, self._format(options, layer.in_features), options.kernel)
        loaded.packed.check()
        return loaded

    @qplug.hookimpl
    def qplug_make_trainable(self, layer: nn.Module) -> qplug.Trainable | None:
        from qplug_weight_only.layer import WeightOnlyLinear
        from qplug_weight_only.trainable import TrainableCodes

        return TrainableCodes(layer.export_codes()) if isinstance(layer, WeightOnlyLinear) else None

    def _format(self, options: Options, features: int) -> qplug.WeightFormat:
        """The group is the largest up to the option that divides the features, or else the smallest."""
        if not isinstance(options, GroupOptions):
            return self.format
        fitting = (size for size in GROUPS if size <= options.group and features % size == 0)
        return replace(self.format, group=next(fitting, GROUPS[-1]))


def _range_refusal(weight: Tensor, format: qplug.WeightFormat) -> qplug.Skip | None:
    limit = _MAX_SCALE * max(map(abs, format.levels))
    if format.scales == "fp16" and max(abs(float(end)) for end in weight.aminmax()) > limit:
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
