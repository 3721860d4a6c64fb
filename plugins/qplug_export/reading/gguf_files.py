"""The keys and the tensors of a GGUF file, which may be split into parts.

The `gguf` package's reader makes several arrays of each token, which is slow for a large vocabulary, and
it does not say which tensor a damaged file lacks.
"""

from __future__ import annotations

import io
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

import qplug
from qplug_export.gguf.blocks import FORMATS

FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
# struct's letter for each of GGUF's types of value, in their order. Texts and arrays have none.
_LETTERS = "BbHhIif?  Qqd"
_VERSIONS = (2, 3)
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class Entry:
    """One tensor. `shape` is in torch's order, and `start` counts the bytes before it in its file."""

    path: Path
    kind: Kind
    shape: tuple[int, ...]
    start: int

    @property
    def row_bytes(self) -> int:
        block, size = GGML_QUANT_SIZES[self.kind]
        return int(self.shape[-1] // block * size)

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def read(self, index: int | None = None) -> Tensor:
        """Give floats, or else uint8 [..., bytes of a row]. With an `index`, only that of the first axis."""
        rows = self.shape[:-1] if index is None else self.shape[1:-1]
        raw = torch.empty(*rows, self.row_bytes, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start + (index or 0) * raw.numel())
            if file.readinto(raw.numpy().data) != raw.numel():
                raise ValueError(f"{self.path} has been cut short")
        return raw.view(FLOATS.get(self.kind, torch.uint8))


def read_parts(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Give the keys and the tensors of a model, from any of its files."""
    metadata, entries = _read_part(path)
    if (count := metadata.get("split.count", 0)) <= 1:
        return metadata, entries
    if (name := _PART.fullmatch(path.name)) is None:
        raise qplug.CheckpointError(
            f"{path} is one of {count} parts; name them as NAME-00001-of-{count:05}.gguf"
        )
    paths = [
        path.with_name(f"{name['stem']}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)
    ]
    if absent := [each for each in paths if not each.is_file()]:
        raise qplug.CheckpointError(f"{absent[0]} is missing; put all {count} parts in one folder")
    parts = [(metadata, entries) if each == path else _read_part(each) for each in paths]
    joined = {name: entry for _, own in parts for name, entry in own.items()}
    if {own.get("split.tensors.count") for own, _ in parts} != {len(joined)}:
        raise qplug.CheckpointError(f"the parts of {path} are not those of one model; fetch them again")
    return parts[0][0], joined


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    with path.open("rb") as file:
        header = _Header(file, path)
        if file.read(4) != b"GGUF":
            raise qplug.CheckpointError(f"{path} is no GGUF file; if it came by git, run `git lfs pull`")
        version, tensors, keys = header.numbers("IQQ")
        if version not in _VERSIONS:
            raise qplug.CheckpointError(
                f"{path} has GGUF's version {version}; qplug reads 2 and 3, little-endian"
            )
        metadata = {header.text(): header.value(*header.numbers("I")) for _ in range(keys)}
        listed: list[tuple[Any, ...]] = [
            (header.text(), header.array("Q", *header.numbers("I")), *header.numbers("IQ"))
            for _ in range(tensors)
        ]
        data = file.tell() + -file.tell() % (metadata.get("general.alignment") or GGUF_DEFAULT_ALIGNMENT)
    entries: dict[str, Entry] = {}
    for name, sizes, number, offset in listed:
        if number not in (*FORMATS, *FLOATS):
            kind = next((each.name for each in Kind if each == number), number)
            known = ", ".join(each.name for each in (*FORMATS, *FLOATS))
            raise qplug.CheckpointError(
                f"{name!r} in {path} has the GGML type {kind}, and qplug reads {known}"
            )
        if name in entries or not sizes or not all(sizes) or sizes[0] % GGML_QUANT_SIZES[number][0]:
            raise qplug.CheckpointError(
                f"{name!r} in {path} is listed twice or with a wrong shape; fetch it again"
            )
        entries[name] = entry = Entry(path, Kind(number), tuple(reversed(sizes)), data + offset)
        if entry.start + entry.size > header.size:
            raise qplug.CheckpointError(f"{path} ends before its tensor {name!r} does; fetch it again")
    return metadata, entries


class _Header:
    """Reads values in turn. No length is believed that goes beyond the file."""

    def __init__(self, file: io.BufferedReader, path: Path) -> None:
        self._file, self._path, self.size = file, path, path.stat().st_size

    def numbers(self, letters: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{letters}", self._take(struct.calcsize(f"<{letters}")))

    def array(self, letter: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(f"<{letter}"))
        return list(struct.unpack(f"<{count}{letter}", data))

    def text(self) -> str:
        return self._take(*self.numbers("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.numbers(self._letter(kind))[0]
        kind, count = self.numbers("IQ")
        if kind in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            return [self.value(kind) for _ in range(count)]
        return self.array(self._letter(kind), count)

    def _letter(self, kind: int) -> str:
        if kind >= len(_LETTERS):
            raise qplug.CheckpointError(f"the header of {self._path} is damaged; fetch it again")
        return _LETTERS[kind]

    def _take(self, count: int) -> bytes:
        if count > self.size or len(data := self._file.read(count)) < count:
            raise qplug.CheckpointError(f"{self._path} ends within its header; fetch it again")
        return data
