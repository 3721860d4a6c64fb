"""Makes a layer of another tool's codes."""

from __future__ import annotations

from torch import nn

import qplug
from qplug_weight_only.formats import held_by_variant
from qplug_weight_only.layer import WeightOnlyLinear
from qplug_weight_only.packed import PackedWeight
from qplug_weight_only.reordered import ORDER, ReorderedLinear


def adopt(layer: nn.Linear, codes: qplug.Codes) -> tuple[str, nn.Module] | None:
    """Give the variant and its layer, or `None` if no variant of this family holds the codes."""
    if codes.rounds_inputs or codes.input_scale is not None:
        return None
    try:
        variant, codes = held_by_variant(codes)
    except qplug.FormatError:
        return None
    tensors = dict(PackedWeight.of(codes).tensors)
    if codes.input_order is None:
        return variant, WeightOnlyLinear(layer, tensors, codes.format, "auto")
    return variant, ReorderedLinear(layer, tensors | {ORDER: codes.input_order.int()}, codes.format, "auto")
