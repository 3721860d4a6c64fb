"""A rounded weight as it passes between methods, layers and other runtimes. This imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from qplug.errors import UsageError
from qplug.weight_format import E4M3, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

_BY_GROUP, _BY_BLOCK = ("scales", "zero_points", "minimums"), ("outer_scales", "outer_minimums")


@dataclass(init=False)
class Codes:
    """A linear layer's weight in a `WeightFormat`. A weight is its value times its scale, less its minimum.

    values: [N, K], the levels less their zero points. They are integers for a range, and floats for a table.
    scales: [N, groups], of any float dtype. The last group may be short.
    format: for signed integers or float8_e4m3fn, `bits` and `group` may be given in its place.
    rounds_inputs: whether each row of the input is rounded to the values' number format too.
    input_scale: FP32 [K], which the input is multiplied by first, or `None`.
    input_rotation: orthogonal FP32 [B, B], or `None`. After its scale, the input is padded with zeros to a
        multiple of B, and each B features are multiplied by this. The values have columns for the padding.
    input_order: int64 [K], the input feature that each column multiplies, or `None` if they are in order.
    zero_points: [N, groups], the levels that were subtracted, if the format has them.
    outer_scales: [N, blocks], the units that the scales are stored in, if the format has them.
    minimums, outer_minimums: as the scales and their units, if the format has them.
    is_sparse: whether two of each four values were pruned, and so are zero.
    is_by_tap: whether they are a convolution's, with the channels of each tap side by side. The input's scale
        and rotation are then over the channels.

    The codes of stacked experts have one more axis in front.
    """

    values: Tensor
    scales: Tensor
    format: WeightFormat
    rounds_inputs: bool
    input_scale: Tensor | None
    zero_points: Tensor | None
    outer_scales: Tensor | None
    minimums: Tensor | None
    outer_minimums: Tensor | None
    input_order: Tensor | None
    input_rotation: Tensor | None
    is_sparse: bool
    is_by_tap: bool

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        bits: int | None = None,
        group: int | None = None,
        rounds_inputs: bool = False,
        input_scale: Tensor | None = None,
        *,
        format: WeightFormat | None = None,
        zero_points: Tensor | None = None,
        outer_scales: Tensor | None = None,
        minimums: Tensor | None = None,
        outer_minimums: Tensor | None = None,
        input_order: Tensor | None = None,
        input_rotation: Tensor | None = None,
        is_sparse: bool = False,
        is_by_tap: bool = False,
    ) -> None:
        if format is None:
            if bits is None:
                raise UsageError("give the codes their format, or else their bits")
            levels = E4M3 if values.is_floating_point() else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
            format = WeightFormat(levels, group, "fp16" if str(scales.dtype) == "torch.float16" else "fp32")
        self.values, self.scales, self.format = values, scales, format
        self.rounds_inputs, self.input_scale, self.input_order = rounds_inputs, input_scale, input_order
        self.zero_points, self.outer_scales = zero_points, outer_scales
        self.minimums, self.outer_minimums = minimums, outer_minimums
        self.input_rotation, self.is_sparse, self.is_by_tap = input_rotation, is_sparse, is_by_tap

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def group(self) -> int | None:
        return self.format.group

    def for_each_feature(self, by_group: Tensor) -> Tensor:
        """Repeat [..., N, groups] to [..., N, K]."""
        features = self.values.shape[-1]
        return by_group.repeat_interleave(self.group or features, -1)[..., :features]

    def indices(self) -> Tensor:
        """The place of each weight's level among the format's, as uint8 [..., N, K]."""
        shift = self.zero_points
        return self.format.indices_of(
            self.values if shift is None else self.values + self.for_each_feature(shift)
        )

    def dequantize(self) -> Tensor:
        """The FP32 weight [..., N, K], without the input's scale, rotation and order."""
        weight = self.for_each_feature(self.scales.float()) * self.values.float()
        return weight if self.minimums is None else weight.sub_(self.for_each_feature(self.minimums))

    def regroup(self, group: int | None) -> Codes:
        """The same weights in groups of a size that divides the present one, which repeat its numbers."""
        if group == self.group:
            return self
        if group is None or (self.group or group) % group:
            raise UsageError(f"groups of {self.group} cannot be split into groups of {group}")
        count = -(-self.values.shape[-1] // group)
        repeats = self.group // group if self.group else count
        changes: dict[str, Any] = {
            name: each.repeat_interleave(repeats, -1)[..., :count]
            for name in _BY_GROUP
            if (each := getattr(self, name)) is not None
        }
        return replace(self, format=replace(self.format, group=group), **changes)

    def rotated_as(self, rotation: Tensor) -> Codes | None:
        """The same layer for inputs that are rotated by this FP32 [B, B], or `None` if a value would change.

        Only columns move or change their sign, so the two rotations must differ in no more than that. The
        codes must be signed integers with one scale for each row.
        """
        own, levels = self.input_rotation, self.format.levels
        if own is None or own.shape != rotation.shape or self.group or not self.format.is_integer:
            return None
        change = own.T @ rotation.to(own.device)
        closeness, sources = change.abs().max(0)
        if closeness.min() < 1 - 1e-5:
            return None
        signs = change.gather(0, sources[None])[0].sign().to(self.values)
        blocks = self.values.unflatten(-1, (-1, len(own))).index_select(-1, sources.to(signs.device))
        # The lowest level has no opposite.
        if (blocks[..., signs < 0] < -levels[-1]).any():
            return None
        return replace(self, values=blocks.mul_(signs).flatten(-2), input_rotation=rotation.to(own.device))

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> Codes:
        """Apply a function to each tensor that has the axis N, as to pick an expert or some of the rows."""
        tensors = {name: getattr(self, name) for name in ("values", *_BY_GROUP, *_BY_BLOCK)}
        changes: dict[str, Any] = {name: function(each) for name, each in tensors.items() if each is not None}
        return replace(self, **changes)
