"""Writes a model's GGUF files, with one layer unpacked at a time."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.gguf.blocks import FORMATS, to_blocks
from qplug_export.gguf.contents import layouts_of
from qplug_export.gguf.header import add_provenance, header_of, padded, write_header
from qplug_export.gguf.layout import DTYPES, Layout, Slot
from qplug_export.gguf.places import Part, floats, map_rows, shape_of
from qplug_export.parts import outlines_of

# Packing takes several bytes for each weight, so a large table goes in pieces.
MAX_PACKED_WEIGHTS = 2**24


def write(
    model: Any,
    layers: Mapping[str, qplug.Codes],
    companions: Mapping[str, Any],
    folder: Path,
    card: qplug.ModelCard,
) -> None:
    layouts, left_out = layouts_of(model, layers, outlines_of(layers), companions)
    for reason in (reason for layout in layouts for reason in layout.misfits.values()):
        raise qplug.FormatError(reason)
    name = Path(model.name_or_path).name.removesuffix(".gguf") or "model"
    for prefix, layout in zip(("", "mmproj-"), layouts, strict=False):
        path, header = (
            folder / f"{prefix}{name}-{layout.main_kind.name}.gguf",
            header_of(model, layout, companions),
        )
        add_provenance(header, card)
        _write_tensors(layout, path, write_header(header, path))
        for message in _remarks(layout):
            warnings.warn(message, stacklevel=1)
    if left_out:
        warnings.warn(
            f"gguf left out {len(left_out)} tensors, such as {left_out[0]!r}; qplug.save keeps them",
            stacklevel=1,
        )


def _remarks(layout: Layout) -> Iterator[str]:
    if decoded := list(layout.decoded.values()):
        yield f"gguf has {len(decoded)} compressed layers as floats, since {decoded[0]}"
    widened = {
        (codes.bits, slot.kind.name)
        for slot in layout.slots.values()
        if isinstance(codes := layout.sources[slot.keys[0]].outline, qplug.Codes)
        and slot.kind in FORMATS
        and FORMATS[slot.kind].bits > codes.bits
    }
    for bits, kind in sorted(widened):
        yield f"gguf holds these {bits}-bit codes only as {kind}, at that type's size; q{bits}_k is smaller"
    yield from layout.description.remarks()


def _write_tensors(layout: Layout, path: Path, start: int) -> None:
    """A source may be split over several tensors and be a part of each, so its pieces go to their offsets."""
    targets, end = defaultdict(list), start
    for slot in layout.slots.values():
        for index, key in enumerate(slot.keys):
            targets[key].append((slot, end + index * slot.bytes // len(slot.keys)))
        end += padded(slot.bytes)
    with path.open("r+b") as file:
        file.truncate(end)
        for key, places in targets.items():
            part = layout.sources[key].load()
            for slot, offset in places:
                file.seek(offset)
                for rows in _in_pieces(slot.place.apply(part)):
                    file.write(_stored(key, rows, slot).contiguous().view(torch.uint8).numpy().data)


def _in_pieces(part: Part) -> Iterator[Part]:
    part = map_rows(part, lambda rows: rows.reshape(-1, rows.shape[-1]))
    count, features = shape_of(part)
    step = max(1, MAX_PACKED_WEIGHTS // features)
    for first in range(0, count, step):
        yield map_rows(part, lambda rows, first=first: rows[first : first + step])


def _stored(key: str, rows: Part, slot: Slot) -> Tensor:
    if slot.kind not in DTYPES:
        assert isinstance(rows, qplug.Codes)
        if rows.format.scale_bits > 8:
            # `dense` and other tools' checkpoints have wider scales than any type.
            rows = replace(rows, scales=_narrowed(key, rows.scales, torch.float16))
        return to_blocks(rows)[0]
    return _narrowed(key, floats(rows), DTYPES[slot.kind])


def _narrowed(key: str, wide: Tensor, dtype: torch.dtype) -> Tensor:
    stored = wide.to(dtype)
    if dtype == torch.float16 != wide.dtype and (stored.isinf() != wide.isinf()).any():
        raise qplug.UsageError(
            f"{key!r} has numbers beyond FP16; load the model in bfloat16, and leave it out with exclude="
        )
    return stored
