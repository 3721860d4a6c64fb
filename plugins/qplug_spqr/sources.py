"""Finds the tensors of an SpQR model: in a Hugging Face checkpoint, or in a folder of per-layer files.

A checkpoint is one safetensors file or shards. A tied tensor may be stored once, with its other names in the
file's metadata. A per-layer folder may be packed by spqr-quant, or be as its quantizer wrote it.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Tensor, nn

from qplug_kernels.spqr.packing import TENSOR_DTYPES
from qplug_spqr.detection import UNQUANTIZED_FILE
from qplug_spqr.layer_files import load_restricted, read_layer_file

WEIGHTS_FILE = "model.safetensors"
# A file, and a tensor's name in it.
Place = tuple[Path, str]
Reader = Callable[[], dict[str, Tensor]]


@dataclass(frozen=True)
class Contents:
    """`packed` reads each quantized layer's tensors on demand. `others` is the rest of the model's state."""

    packed: dict[str, Reader]
    others: dict[str, Tensor]


def read_contents(folder: Path, skeleton: nn.Module) -> Contents:
    if (folder / UNQUANTIZED_FILE).is_file():
        return _per_layer_contents(folder, skeleton)
    places: dict[str, Place] = {}
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
            stored = {key: (path, key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
            # `save_model` stores tied tensors once, and maps each other name to that one in the metadata.
            aliases = {name: stored[key] for name, key in (file.metadata() or {}).items() if key in stored}
        places = aliases | places | stored
    packed: dict[str, Reader] = {}
    for layer in [key.removesuffix(".dense_weights") for key in places if key.endswith(".dense_weights")]:
        keys = {name: key for name in TENSOR_DTYPES if (key := f"{layer}.{name}") in places}
        packed[layer] = functools.partial(_read_tensors, {name: places.pop(k) for name, k in keys.items()})
    return Contents(packed, _read_tensors(places))


def _weight_files(folder: Path) -> list[Path]:
    index = folder / f"{WEIGHTS_FILE}.index.json"
    if not index.is_file():
        return [folder / WEIGHTS_FILE]
    return [folder / Path(name).name for name in set(json.loads(index.read_bytes())["weight_map"].values())]


def _read_tensors(places: dict[str, Place]) -> dict[str, Tensor]:
    tensors = {}
    for name, (path, key) in places.items():
        with safe_open(path, "pt") as file:
            # A view of the mapped file would change, or vanish, with the file.
            tensors[name] = file.get_tensor(key).clone()
    return tensors


def _per_layer_contents(folder: Path, skeleton: nn.Module) -> Contents:
    """Files are named by block number and by the layer's name within its block."""
    lists = {name: module for name, module in skeleton.named_modules() if isinstance(module, nn.ModuleList)}
    blocks = max(lists, key=lambda name: len(list(lists[name].parameters())))
    packed: dict[str, Reader] = {
        f"{blocks}.{path.parent.name}.{path.name}": functools.partial(_read_file, path)
        for path in folder.glob("[0-9]*/[!.]*")
    }
    return Contents(packed, dict(load_restricted(folder / UNQUANTIZED_FILE)))


def _read_file(path: Path) -> dict[str, Tensor]:
    return read_layer_file(path).tensors()
