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

    from qplug_weight_only.layer import WeightOnlyLinear

# An FP16 scale is about a group's largest weight over the largest level, and error feedback can raise that.
_MAX_SCALE = 2**14


@dataclass(frozen=True)
class WeightOnlyBackend:
    """A backend for one format, which its options may change.

    `fallback` names one of `qplug.KNOWN_FORMATS`, for layers whose width the format's blocks do not divide.
    """

    summary: str
    format: qplug.WeightFormat
    options: type[Options] = Options
    fallback: str | None = None

    def format_for(self, options: Options, features: int) -> qplug.WeightFormat:
        """The format of a layer of this width."""
        format = options.apply(self.format, features)
        return (
            qplug.KNOWN_FORMATS[self.fallback] if self.fallback and features % (format.block or 1) else format
        )

    @qplug.hookimpl
    def qplug_describe_backend(self) -> qplug.Backend:
        return qplug.Backend(self.summary, self.options, statistics=("hessian", "drift"))

    @qplug.hookimpl
    def qplug_plan_backend(self, options: Options, context: qplug.Context) -> qplug.Plan | qplug.Skip:
        from qplug_weight_only.layer import kernel_refusal

        if reason := kernel_refusal(options.apply(self.format), options.kernel, context.device):
            return qplug.Skip(reason)
        if options.method == "nearest":
            return qplug.Plan(options)
        if options.method == "auto" and (context.random_weights or not context.calibrated):
            cause = "the weights are random" if context.random_weights else "there is no calibration data"
            note = f"rounded to the nearest code, since {cause}"
            return qplug.Plan(replace(options, method="nearest"), notes=(note,))
        if not context.calibrated:
            return qplug.Skip(
                f"method={options.method} needs calibration data; pass some, or use method=nearest"
            )
        if options.method == "gptq":
            return qplug.Plan(options, ("hessian",))
        plan = qplug.Plan(replace(options, method="aimed"), ("hessian", "drift"))
        # Other scales are fitted to the weights of the first token's huge inputs. These cannot be, and
        # making up for that in full would cost all other tokens their precision.
        is_coarse = options.apply(self.format).has_coarse_scales
        return replace(plan, statistics=(*plan.statistics, "capped_rows")) if is_coarse else plan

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
        codes = _round(layer.weight, format, statistics, options)
        return self._with_note(WeightOnlyLinear.from_codes(layer, codes, options.kernel), options)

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
        packed = _pack_each(_round(weights, format, statistics, options))
        return [
            self._with_note(WeightOnlyLinear(layer, tensors, format, options.kernel), options)
            for layer, tensors in zip(layers, packed, strict=True)
        ]

    @qplug.hookimpl
    def qplug_load_layer(
        self, layer: nn.Linear | nn.Conv2d, options: Options, tensors: Mapping[str, Tensor]
    ) -> nn.Module:
        from torch import nn

        from qplug_weight_only.layer import WeightOnlyLinear
        from qplug_weight_only.reordered import ORDER, ReorderedLinear

        if not isinstance(layer, nn.Linear):
            raise ValueError(f"this backend holds linear layers only, not {layer}")
        kind = ReorderedLinear if ORDER in tensors else WeightOnlyLinear
        loaded = kind(layer, tensors, self.format_for(options, layer.in_features), options.kernel)
        loaded.packed.check()
        return loaded

    @qplug.hookimpl
    def qplug_adopt_codes(self, layer: nn.Linear, codes: qplug.Codes) -> tuple[str, nn.Module] | None:
        """Any backend of the family answers for all of them."""
        from qplug_weight_only.adoption import adopt

        return adopt(layer, codes)

    @qplug.hookimpl
    def qplug_make_trainable(self, layer: nn.Module) -> qplug.Trainable | None:
        from qplug_weight_only.layer import WeightOnlyLinear
        from qplug_weight_only.trainable import TrainableCodes

        return TrainableCodes(layer.export_codes()) if isinstance(layer, WeightOnlyLinear) else None

    def _with_note(self, layer: WeightOnlyLinear, options: Options) -> WeightOnlyLinear:
        """Have the summary say so if the layer's width did not take the format that was asked for."""
        if layer.format != (asked := options.apply(self.format)):
            taken = self.fallback if asked.block else f"groups of {layer.format.group}"
            note = f"took {taken}, for a width that {asked.block or asked.group} does not divide"
            vars(layer)["qplug_note"] = note
        return layer


def _round(
    weight: Tensor, format: qplug.WeightFormat, statistics: qplug.Statistics | None, options: Options
) -> qplug.Codes:
    """Servers load integer weights' scales in the model's dtype, so a BF16 model's fit in BF16 too."""
    import torch

    aimed = options.method == "aimed"
    if weight.dtype != torch.bfloat16 or format.scales != "fp16" or format.minimums or not format.is_integer:
        return qplug.round_weight(weight, format, statistics, aimed=aimed)
    codes = qplug.round_weight(weight, replace(format, scales="bf16"), statistics, aimed=aimed)
    return replace(codes, format=format, scales=codes.scales.half())


def _range_refusal(weight: Tensor, format: qplug.WeightFormat) -> qplug.Skip | None:
    # A minimum is about as large as the weights themselves.
    limit = _MAX_SCALE * (1 if format.minimums else max(map(abs, format.levels)))
    if (format.scales == "fp16" or format.block) and max(
        abs(float(end)) for end in weight.detach().aminmax()
    ) > limit:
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
