"""What the integer weights of AutoGPTQ and AutoAWQ share: zero points and groups."""

from __future__ import annotations

import torch
from torch import Tensor

import qplug

WORD_BITS = 32
_SCALE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def integer_codes(
    fields: Tensor, zeros: Tensor | None, scales: Tensor, bits: int, group: int | None
) -> qplug.Codes:
    """A weight is (field - zero) x scale. Fields are uint8 [N, K], and absent zeros are the middle."""
    middle = 2 ** (bits - 1)
    kind = _SCALE_NAMES.get(scales.dtype, "fp32")
    format = qplug.WeightFormat(range(-middle, middle), group, kind, zeros is not None)  # type: ignore[arg-type]
    codes = qplug.Codes(format.levels_at(fields), scales, format=format)
    if zeros is not None:
        codes.zero_points = format.levels_at(zeros)
        codes.values.sub_(codes.for_each_feature(codes.zero_points))
    return codes


def order_of_groups(groups: Tensor, size: int | None, role: str) -> Tensor | None:
    """Give the order of columns that makes each group of act-order a run, or `None` if they are in it."""
    ranked, order = groups.long().sort(stable=True)
    in_turn = torch.arange(len(groups))
    if not torch.equal(ranked, in_turn // (size or len(groups))):
        raise ValueError(f'its "{role}" does not put {size or "all"} columns in each group')
    return None if torch.equal(order, in_turn) else order
