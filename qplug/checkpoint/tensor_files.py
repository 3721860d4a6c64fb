"""Writes and reads a model's tensors as safetensors files, each shared tensor once."""

from __future__ import annotations

import json
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qplug.errors import CheckpointError

# Saving holds one file's tensors on the host, and loading maps one file, so this bounds their extra memory.
FILE_BYTES = 2**29


@dataclass(frozen=True)
class Layout:
    """The `variant` and the `max_shard_size` of `save_pretrained`, where it gives them."""

    variant: str | None = None
    file_bytes: int | None = None


def split_ties(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each distinct tensor under its first name, and for each of its other names that first one."""
    first_names: dict[object, str] = {}
    ties = {}
    for name, tensor in tensors.items():
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        first = first_names.setdefault(view if tensor.numel() else name, name)
        if first != name:
            ties[name] = first
    return {name: tensors[name] for name in first_names.values()}, ties


def write_tensors(folder: Path, stem: str, tensors: Mapping[str, Tensor], layout: Layout) -> list[Path]:
    """As transformers and diffusers lay them out: in one file, or in several with an index."""
    parts = list(_parts(tensors, layout.file_bytes or FILE_BYTES))
    tag = f".{layout.variant}" if layout.variant else ""
    suffixes = [f"-{number:05}-of-{len(parts):05}" for number in range(1, len(parts) + 1)]
    paths = [folder / f"{stem}{tag}{suffix if len(parts) > 1 else ''}.safetensors" for suffix in suffixes]
    for path, part in zip(paths, parts, strict=True):
        save_file(_on_host(part), path, metadata={"format": "pt"})
        # safetensors makes its files private to their owner, whatever the umask says.
        path.chmod(stat.S_IMODE(folder.stat().st_mode) & 0o666)
    if len(parts) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {key: path.name for path, part in zip(paths, parts, strict=True) for key in part},
        }
        (folder / f"{stem}.safetensors.index{tag}.json").write_text(json.dumps(index, indent=1) + "\n")
    return paths


def map_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    """Map the files' tensors, whose values are read only when they are used."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not iterable)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is not a valid safetensors file: {error}") from error
    return tensors


def read_tensors(paths: Iterable[Path], device: torch.device) -> dict[str, Tensor]:
    """Copy the tensors, because a mapped one is not aligned for kernels and changes with its file."""
    return {key: each.to(device, copy=True) for path in paths for key, each in map_tensors([path]).items()}


def _parts(tensors: Mapping[str, Tensor], file_bytes: int) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if part and size + tensor.nbytes > file_bytes:
            yield part
            part, size = {}, 0
        part[name] = tensor
        size += tensor.nbytes
    yield part


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU tensors that share no storage, which is all that safetensors takes."""
    separate = {}
    storages: set[int] = set()
    for name, tensor in tensors.items():
        dense = tensor.detach().cpu().contiguous()
        storage = dense.untyped_storage().data_ptr()
        separate[name] = dense.clone() if storage in storages else dense
        storages.add(separate[name].untyped_storage().data_ptr())
    return separate
