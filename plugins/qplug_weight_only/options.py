"""The options of weight-only backends, and how they change a backend's format."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import qplug

GROUPS = (256, 128, 64, 32, 16)
# A group that does not divide a layer's width shrinks, but to no less than this.
_MIN_FITTED_GROUP = 32
_GROUP_HELP = {"help": "weights that share a scale; fewer in a layer that this does not divide"}
_SCALES_HELP = {"help": "the scales' type"}

Group = Literal[256, 128, 64, 32, 16, "row"]
FloatScales = Literal["fp16", "bf16", "fp32"]


@dataclass(frozen=True)
class Options:
    method: Literal["auto", "aimed", "gptq", "nearest"] = field(
        default="auto",
        metadata={"help": "auto is aimed, given calibration data: gptq towards the float model's outputs"},
    )
    kernel: Literal["auto", "sm90", "sm80", "cpu", "reference"] = field(
        default="auto", metadata={"help": "the implementation; auto picks it by device"}
    )

    def apply(self, format: qplug.WeightFormat, features: int | None = None) -> qplug.WeightFormat:
        """A backend's format under these options, for a layer of that width if one is given."""
        return format

    @classmethod
    def asking_for(cls, format: qplug.WeightFormat) -> dict[str, Any]:
        """The values of the options that come nearest to a format."""
        return {}


@dataclass(frozen=True)
class _Scales:
    group: Group = field(default=128, metadata=_GROUP_HELP)
    scales: FloatScales = field(default="fp16", metadata=_SCALES_HELP)


@dataclass(frozen=True)
class GroupOptions(Options, _Scales):
    """Adds the options of float scales, which are listed first."""

    def apply(self, format: qplug.WeightFormat, features: int | None = None) -> qplug.WeightFormat:
        """The group is the largest up to the option that divides the features, or else the smallest."""
        group: int | None = None if self.group == "row" else self.group
        while group and features and features % group and group > _MIN_FITTED_GROUP:
            group //= 2
        return replace(format, group=group, scales=self.scales)

    @classmethod
    def asking_for(cls, format: qplug.WeightFormat) -> dict[str, Any]:
        group = format.group if format.group in GROUPS else "row"
        return {"group": group, "scales": format.scales if format.scale_bits > 8 else "fp16"}


@dataclass(frozen=True)
class IntegerOptions(GroupOptions):
    zero_point: bool = field(default=False, metadata={"help": "give each group its own code for zero"})
    minimums: bool = field(default=False, metadata={"help": "give each group a float offset, as Q4_1 does"})

    def __post_init__(self) -> None:
        if self.zero_point and self.minimums:
            raise ValueError("zero_point and minimums both shift a group; keep one")

    def apply(self, format: qplug.WeightFormat, features: int | None = None) -> qplug.WeightFormat:
        levels = range(len(format.levels)) if self.minimums else format.levels
        grouped = super().apply(format, features)
        return replace(grouped, levels=levels, zero_point=self.zero_point, minimums=self.minimums)

    @classmethod
    def asking_for(cls, format: qplug.WeightFormat) -> dict[str, Any]:
        return super().asking_for(format) | {"zero_point": format.zero_point, "minimums": format.minimums}


@dataclass(frozen=True)
class Fp8Options(GroupOptions):
    """FP8's levels reach so far that its scales would be subnormal in FP16."""

    group: Group = field(default="row", metadata=_GROUP_HELP)
    scales: FloatScales = field(default="fp32", metadata=_SCALES_HELP)


@dataclass(frozen=True)
class Nvfp4Options(Options):
    scales: Literal["e4m3", "e4m3_divided"] = field(
        default="e4m3", metadata={"help": "whether the layer's global scale multiplies or divides"}
    )

    def apply(self, format: qplug.WeightFormat, features: int | None = None) -> qplug.WeightFormat:
        return replace(format, scales=self.scales)

    @classmethod
    def asking_for(cls, format: qplug.WeightFormat) -> dict[str, Any]:
        return {"scales": format.scales} if format.scales == "e4m3_divided" else {}
