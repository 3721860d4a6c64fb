"""Makes a layer of another tool's codes."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, nn

import qplug
from qplug_kernels.weight_only.layout import BAND
from qplug_weight_only.formats import held_by_variant
from qplug_weight_only.layer import WeightOnlyLinear
from qplug_weight_only.packed import PackedWeight
from qplug_weight_only.reordered import ORDER, ReorderedLinear

# Packing makes several copies of what it is given, and a token table has up to a billion weights.
_MAX_WEIGHTS_AT_ONCE = 2**22


def adopt(layer: nn.Linear, codes: qplug.Codes) -> tuple[str, nn.Module] | None:
    """Give the variant and its layer, or `None` if no variant of this family holds the codes."""
    if codes.rounds_inputs or codes.input_scale is not None or codes.input_rotation is not None:
        return None
    try:
        variant, codes = held_by_variant(codes)
    except qplug.FormatError:
        return None
    tensors = _packed(codes)
    if codes.input_order is None:
        return variant, WeightOnlyLinear(layer, tensors, codes.format, "auto")
    return variant, ReorderedLinear(layer, tensors | {ORDER: codes.input_order.int()}, codes.format, "auto")


def _packed(codes: qplug.Codes) -> dict[str, Tensor]:
    """Each stored tensor has the bands as its first axis, so runs of whole bands can be packed apart."""
    outputs, features = codes.values.shape
    step = max(_MAX_WEIGHTS_AT_ONCE // features // BAND, 1) * BAND
    runs = (operator.itemgetter(slice(start, start + step)) for start in range(0, outputs, step))
    pieces = [PackedWeight.of(codes.map_rows(rows)).tensors for rows in runs]
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
