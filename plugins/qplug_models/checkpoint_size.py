"""Finds the size of the checkpoint that the user has, which a cast to `--dtype` hides."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from pathlib import Path

from safetensors import safe_open
from torch import nn

import qplug
from qplug_models.source import Source, is_readable

# In the order in which transformers and diffusers look for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
# Headers and a few unused tensors are not worth a second size in the answer.
_MIN_DIFFERENCE = 0.1


def state_bytes(model: nn.Module) -> int:
    """Count the bytes of the model's parameters and buffers, tied ones once."""
    tensors = (*model.parameters(), *model.buffers())
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))


def with_checkpoint_bytes(workload: qplug.Workload, size: int) -> qplug.Workload:
    """Put the size among the details, unless it is 0 or about that of the model as it is measured."""
    if not size or math.isclose(size, state_bytes(workload.model), rel_tol=_MIN_DIFFERENCE):
        return workload
    return replace(workload, details={**workload.details, "checkpoint_bytes": size})


def checkpoint_bytes(source: Source, workload: qplug.Workload) -> int:
    """Return what the workload's model takes in the source's files, or 0 if they cannot be found."""
    if source.kind == "read" or (source.kind == "file" and is_readable(source.ref)):
        return 0
    if source.kind == "file":
        return _share_of_file(Path(source.ref), workload.model)
    if source.kind != "pipeline":
        return _folder_bytes(source.ref, "")
    sizes = [_folder_bytes(source.ref, name) for name in str(workload.details["components"]).split(",")]
    # Early pipelines keep their one model at the top.
    return sum(sizes) if all(sizes) else _folder_bytes(source.ref, "")


def _folder_bytes(ref: str, subfolder: str) -> int:
    for name in _WEIGHT_FILES:
        index = _local_file(ref, subfolder, f"{name}.index.json")
        shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index else set()
        for names in ({name}, shards):
            files = [file for each in names if (file := _local_file(ref, subfolder, each))]
            if files and len(files) == len(names):
                return sum(file.stat().st_size for file in files)
    return 0


def _local_file(ref: str, subfolder: str, name: str) -> Path | None:
    """The model has been loaded, so a repository's files are in the cache."""
    from huggingface_hub import try_to_load_from_cache

    inner = Path(subfolder, name)
    found = Path(ref, inner) if Path(ref).is_dir() else try_to_load_from_cache(ref, inner.as_posix())
    return Path(found) if isinstance(found, str | Path) and Path(found).is_file() else None


def _share_of_file(file: Path, model: nn.Module) -> int:
    """A single file may hold a whole pipeline, so the model gets its share by the number of weights."""
    with safe_open(file, "pt") as tensors:
        names = tensors.keys()
        stored = sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    return file.stat().st_size * sum(weight.numel() for weight in model.parameters()) // stored
