"""Writes a safetensors file one tensor at a time. The library's own writer needs all of them at once."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# The keys of qplug's metadata. ComfyUI would take one named "config" for its own.
CARD, CONFIGURATION = "qplug.model_card", "qplug.diffusers_config"
MAX_ENTRY_BYTES, MAX_METADATA_BYTES = 160, 16384
_ALIGNMENT = 8
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
}


def save(path: Path, tensors: Iterable[tuple[str, Tensor]], most: int, metadata: Mapping[str, str]) -> None:
    """Write at most `most` CPU tensors. The header goes in last, padded with spaces as the format allows."""
    room = most * MAX_ENTRY_BYTES + MAX_METADATA_BYTES
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    with path.open("wb") as file:
        file.seek(_ALIGNMENT + room)
        end = 0
        for name, tensor in _aligned(tensors):
            start, end = end, end + tensor.nbytes
            header[name] = {
                "dtype": _DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [start, end],
            }
            if tensor.numel():
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        text = json.dumps(header, separators=(",", ":")).encode()
        if len(text) > room:
            raise ValueError(f"the header takes {len(text)} bytes, and has room for {room}")
        file.seek(0)
        file.write(room.to_bytes(_ALIGNMENT, "little") + text.ljust(room))


def _aligned(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A file may have no gaps, so the few tensors of odd sizes go last, from the widest dtype down."""
    odd = []
    for name, tensor in tensors:
        if tensor.nbytes % _ALIGNMENT:
            odd.append((name, tensor.clone()))
        else:
            yield name, tensor
    yield from sorted(odd, key=lambda each: -each[1].itemsize)
