"""Decides each tensor's name, type and shape in a file, before any is made."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

import qplug
from qplug_export import fp4
from qplug_export.gguf.blocks import type_of
from qplug_export.gguf.description import Architecture, Description, expert_of
from qplug_export.gguf.places import Part, Place, floats, map_rows, shape_of
from qplug_export.gguf.sources import Source

DTYPES = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
# Checking this many weights at a time needs little memory, and soon meets one that 16 bits do not hold.
_CHECKED = 2**20


@dataclass
class Slot:
    """One tensor of a file.

    shape: that of what `place` makes of one source.
    keys: those of its sources. Experts have one each, in their order.
    """

    place: Place
    kind: Kind
    shape: tuple[int, ...]
    keys: list[str]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if expert_of(self.keys[0]) is None else (len(self.keys), *self.shape)

    @property
    def bytes(self) -> int:
        return bytes_of(self.kind, math.prod(self.whole_shape))


@dataclass
class Layout:
    """One file's tensors.

    misfits: by layer, the reason why the file cannot have it.
    decoded: by layer, the reason why the file has it as floats.
    """

    description: Description
    sources: dict[str, Source]
    slots: dict[str, Slot] = field(default_factory=dict)
    misfits: dict[str, str] = field(default_factory=dict)
    decoded: dict[str, str] = field(default_factory=dict)

    @property
    def main_kind(self) -> Kind:
        """The type of most of the weights, where any compressed type comes before the floats."""
        weights: dict[Kind, int] = {}
        for slot in self.slots.values():
            weights[slot.kind] = weights.get(slot.kind, 0) + math.prod(slot.whole_shape)
        return max(weights, key=lambda kind: (kind not in DTYPES, weights[kind]))


def bytes_of(kind: Kind, weights: int) -> int:
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return int(weights // block * size)


def narrow_kind(parts: Iterable[Part], *, may_round: bool) -> Kind:
    """Choose the type of FP32 matrices. A model that was widened from 16 bits loses nothing by going back."""
    tensors = (each for each in parts if isinstance(each, Tensor) and each.dtype == torch.float32)
    matrices = [each for each in tensors if each.ndim > 1]
    for kind in (Kind.BF16, Kind.F16):
        pieces = (piece for each in matrices for piece in each.split(max(1, _CHECKED // each[0].numel())))
        if all(torch.equal(piece.to(DTYPES[kind]).float(), piece) for piece in pieces):
            return kind
    return Kind.F16 if may_round else Kind.F32


def float_kind(dtype: torch.dtype, narrow: Kind) -> Kind:
    return narrow if dtype == torch.float32 else _KINDS.get(dtype, Kind.F32)


def lay_out(description: Description, sources: Mapping[str, Source], narrow: Kind) -> Layout:
    """Every source must have a place in the description. `narrow` is the type of FP32 matrices."""
    layout = Layout(description, dict(sources))
    stacks: dict[str, tuple[Place, list[str]]] = {}
    for key in sorted(sources, key=lambda key: expert_of(key) or 0):
        for place in description.places_of(key):
            stacks.setdefault(place.name, (place, []))[1].append(key)
    for name, tensor in description.constants().items():
        _add_vector(layout, name, len(tensor), tensor.cpu)
    for name in sorted(stacks, key=_reading_order):
        layout.slots[name] = _slot(layout, *stacks[name], narrow)
    for slot in list(layout.slots.values()):
        if slot.kind == Kind.NVFP4:
            _add_outer_scales(layout, slot)
    return layout


def _reading_order(name: str) -> tuple[int, str]:
    """llama.cpp maps the span of the file that each device needs, so a block's tensors lie together."""
    block = re.search(r"blk\.(\d+)", name)
    return int(block[1]) if block else -1, name


def _slot(layout: Layout, place: Place, keys: list[str], narrow: Kind) -> Slot:
    sources = [layout.sources[key] for key in keys]
    layers, outline = [each.layer for each in sources if each.layer], sources[0].outline
    moved = place.apply(map_rows(outline, lambda rows: rows.to("meta")))
    shape, kinds = tuple(shape_of(moved)), {_kind_of(each, narrow) for each in sources}
    if len(kinds) > 1 and layers:
        layout.misfits |= dict.fromkeys(layers, f"it needs the experts beside {layers[0]!r} in one format")
    kind, is_wide = _kind_of(sources[0], narrow), place.is_wide or len(shape) == 1
    if isinstance(outline, Tensor):
        return Slot(place, Kind.F32 if is_wide else kind, shape, keys)
    reasons = layout.decoded
    if is_wide:
        reason = f"llama.cpp needs {layers[0]!r} in FP32"
    elif isinstance(moved, Tensor):
        reason = f"llama.cpp's order of the weights parts the groups of {layers[0]!r}"
    elif shape[-1] % (block := gguf.GGML_QUANT_SIZES[kind][0]):
        reason = f"blocks of {block} do not divide the {shape[-1]} features of {layers[0]!r}"
        # A vision tower's odd widths should not stand in the way of the language model.
        reasons = layout.misfits if isinstance(layout.description, Architecture) else reasons
    elif kind == Kind.NVFP4 and place.name.split(".")[-2] not in layout.description.scaled():
        reason = f"llama.cpp would ignore the outer scale of {layers[0]!r}"
    else:
        return Slot(place, kind, shape, keys)
    reasons |= dict.fromkeys(layers, reason)
    return Slot(place, Kind.F32 if is_wide else Kind.F16, shape, keys)


def _kind_of(source: Source, narrow: Kind) -> Kind:
    if isinstance(source.outline, Tensor):
        return float_kind(source.outline.dtype, narrow)
    if (kind := type_of(format := source.outline.format)) is None:
        numbers = "8-bit floats" if format.levels == qplug.E4M3 else "number format"
        raise qplug.FormatError(f"it has no type for the {numbers} of {source.layer!r}")
    return kind


def _add_outer_scales(layout: Layout, slot: Slot) -> None:
    """NVFP4's blocks have no room for these, so llama.cpp multiplies the layer's output by another tensor."""
    name = slot.place.name.removesuffix("weight") + "scale"
    # An architecture may have a factor of its own under the same name.
    own = [layout.sources[key] for key in layout.slots[name].keys] if name in layout.slots else []

    def load() -> Tensor:
        parts: Iterable[Any] = (slot.place.apply(layout.sources[key].load()) for key in slot.keys)
        scales = torch.cat([fp4.global_scale(each, divides=False) for each in parts])
        return math.prod((floats(each.load()).float() for each in own), start=scales)

    _add_vector(layout, name, len(slot.keys), load)


def _add_vector(layout: Layout, name: str, length: int, load: Callable[[], Tensor]) -> None:
    """Add a tensor that the model does not have, under a key that no tensor of a model has."""
    layout.sources[key := name.replace(".", " ")] = Source(torch.empty(length), load)
    layout.slots[name] = Slot(Place(name), Kind.F32, (length,), [key])
