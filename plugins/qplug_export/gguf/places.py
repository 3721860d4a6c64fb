"""Where a model's tensor goes in a GGUF file and how it changes on the way, as values that can be undone.

Codes stay codes while whole rows or whole groups move. Any other change decodes them to FP32, which a caller
sees by the type of the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

import qplug

Part = Tensor | qplug.Codes


class Step(Protocol):
    def apply(self, part: Part) -> Part: ...

    def undo(self, part: Part) -> Part: ...


@dataclass(frozen=True, eq=False)
class Place:
    """One tensor of a file. For experts it is the stack of what this makes of each of them.

    name: the file's name for it, in which "{}" stands for the block.
    order: int64, the indices along `axis` that it takes of the model's tensor, or `None` for all as they are.
    steps: what is then done to them.
    is_wide: whether llama.cpp needs FP32 here, as it does for all vectors.
    """

    name: str
    order: Tensor | None = None
    axis: int = 0
    steps: tuple[Step, ...] = ()
    is_wide: bool = False

    def apply(self, part: Part) -> Part:
        part = _taken(part, self.order, self.axis)
        for step in self.steps:
            part = step.apply(part)
        return floats(part).float() if self.is_wide else part


def restored(pieces: Sequence[tuple[Place, Part]]) -> Part:
    """Give the model's tensor, from what a file has in each of that tensor's places."""
    parts = []
    for place, part in pieces:
        for step in reversed(place.steps):
            part = step.undo(part)
        parts.append(part)
    orders, axis = [place.order for place, _ in pieces if place.order is not None], pieces[0][0].axis
    return _taken(_joined(parts, axis), torch.cat(orders).argsort(), axis) if orders else parts[0]


def floats(part: Part) -> Tensor:
    return part if isinstance(part, Tensor) else part.dequantize()


def shape_of(part: Part) -> torch.Size:
    return (part if isinstance(part, Tensor) else part.values).shape


def swapped(outer: int, inner: int, width: int = 1) -> Tensor:
    """Give the order that turns [outer, inner, width] into [inner, outer, width], as a flat int64 vector."""
    return torch.arange(outer * inner * width).view(outer, inner, width).transpose(0, 1).flatten()


def paired(heads: int, size: int, rotated: int) -> Tensor:
    """Give the order of rows that interleaves the two halves of the last `rotated` rows of each head.

    transformers rotates a row with its match in the other half, and many of llama.cpp's architectures with
    its neighbour.
    """
    head = torch.cat([torch.arange(size - rotated), size - rotated + swapped(2, rotated // 2)])
    return (torch.arange(heads)[:, None] * size + head).flatten()


@dataclass(frozen=True)
class OnePlus:
    """The file holds `(1 + weight) * factor`, for a norm that adds the 1 when it runs."""

    factor: float = 1.0

    def apply(self, part: Part) -> Part:
        return (floats(part).float() + 1) * self.factor

    def undo(self, part: Part) -> Part:
        return floats(part).float() / self.factor - 1


@dataclass(frozen=True)
class NegativeExponential:
    def apply(self, part: Part) -> Part:
        return -floats(part).float().exp()

    def undo(self, part: Part) -> Part:
        return (-floats(part).float()).log()


@dataclass(frozen=True)
class Squeezed:
    """The file lacks this axis, whose length is 1."""

    axis: int

    def apply(self, part: Part) -> Part:
        return floats(part).squeeze(self.axis)

    def undo(self, part: Part) -> Part:
        return floats(part).unsqueeze(self.axis)


@dataclass(frozen=True)
class Transposed:
    def apply(self, part: Part) -> Part:
        return floats(part).mT

    undo = apply


@dataclass(frozen=True)
class ByHead:
    """The file has [heads, N / heads, K] for a weight [N, K]."""

    heads: int

    def apply(self, part: Part) -> Part:
        return map_rows(part, lambda rows: rows.unflatten(0, (self.heads, -1)))

    def undo(self, part: Part) -> Part:
        return map_rows(part, lambda rows: rows.flatten(0, 1))


@dataclass(frozen=True)
class Reshaped:
    before: tuple[int, ...]
    after: tuple[int, ...]

    def apply(self, part: Part) -> Part:
        return floats(part).reshape(self.after)

    def undo(self, part: Part) -> Part:
        return floats(part).reshape(self.before)


def map_rows(part: Part, function: Any) -> Part:
    return function(part) if isinstance(part, Tensor) else part.map_rows(function)


def _taken(part: Part, order: Tensor | None, axis: int) -> Part:
    if order is None:
        return part
    if axis == 0:
        return map_rows(part, lambda rows: rows.index_select(0, order.to(rows.device)))
    if isinstance(part, qplug.Codes) and (moved := _with_columns(part, order)) is not None:
        return moved
    tensor = floats(part)
    return tensor.index_select(axis, order.to(tensor.device))


def _with_columns(codes: qplug.Codes, order: Tensor) -> qplug.Codes | None:
    """Give `None` if the order would part columns that share a scale or an outer scale."""
    features, moved = len(order), {}
    if features % (codes.group or features):
        return None
    for name, tensor in _tensors(codes).items():
        if (count := tensor.shape[-1]) > 1:
            if features % count:
                return None
            owners = order.view(count, -1) // (features // count)
            if (owners != owners[:, :1]).any():
                return None
            moved[name] = tensor.index_select(-1, owners[:, 0].to(tensor.device))
    return replace(codes, **moved)  # type: ignore[arg-type]


def _joined(parts: Sequence[Part], axis: int) -> Part:
    if len(parts) == 1:
        return parts[0]
    codes = [part for part in parts if isinstance(part, qplug.Codes)]
    if len(codes) < len(parts) or any(each.format != codes[0].format for each in codes):
        return torch.cat([floats(part) for part in parts], axis)
    joined: dict[str, Any] = {
        name: torch.cat([getattr(each, name) for each in codes]) for name in _tensors(codes[0])
    }
    return replace(codes[0], **joined)


def _tensors(codes: qplug.Codes) -> dict[str, Tensor]:
    return {name: value for name, value in vars(codes).items() if isinstance(value, Tensor)}
