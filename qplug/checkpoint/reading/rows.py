"""Joins the rows of weights that a checkpoint stores apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qplug.codes import Codes

_OF_INPUTS = ("input_scale", "input_order", "input_rotation")


def join_rows(parts: Sequence[Codes]) -> Codes | None:
    """Give the codes of all rows in turn, or `None` if the parts differ in more than their rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if not all(_are_alike(first, other) for other in parts[1:]):
        return None
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts])
        for name, value in vars(first).items()
        if isinstance(value, Tensor) and name not in _OF_INPUTS
    }
    return replace(first, **joined)


def _are_alike(one: Codes, other: Codes) -> bool:
    def traits(codes: Codes) -> tuple[object, ...]:
        of_inputs = (getattr(codes, name) for name in _OF_INPUTS)
        listed = [each if each is None else each.tolist() for each in of_inputs]
        return codes.format, codes.rounds_inputs, codes.values.shape[1:], listed

    return traits(one) == traits(other)
