"""The tensors and the configuration of a folder in transformers' layout."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

import qplug
from qplug_export.compressed_tensors.served_names import plain_name

Readers = dict[str, Callable[[], Tensor | qplug.Codes]]

_WEIGHTS = "model.safetensors"


class TensorFolder:
    """Tensors are read and not mapped, so that the memory holds only what has been made of them."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Any] = {}
        # Experts are asked for in turn, each with the codes and the scales of its two projections.
        self._stack = functools.lru_cache(maxsize=4)(self.read)
        for path in _weight_files(folder):
            try:
                file: Any = safe_open(path, framework="pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise qplug.CheckpointError(
                    f"{path} is missing or damaged, so fetch it again: {error}"
                ) from error
            self.files |= dict.fromkeys(file.keys(), file)

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self.files[name].get_tensor(name)
        return tensor

    def by_expert(self, projection: str, unpack: Callable[..., qplug.Codes], *stacks: str) -> Readers:
        """Give a reader for each expert's `projection`, which unpacks that expert's part of each stack."""
        if absent := [name for name in stacks if name not in self.files]:
            raise qplug.CheckpointError(f"the checkpoint lacks {absent[0]!r}; fetch it again")
        shapes = [self.files[name].get_slice(name).get_shape() for name in stacks]
        if any(len(shape) < 3 or shape[0] != shapes[0][0] for shape in shapes):
            raise qplug.CheckpointError(
                f"{' and '.join(map(repr, stacks))} have the shapes {shapes}, which do not fit"
            )
        holder, _, role = projection.rpartition(".")

        def read(index: int) -> qplug.Codes:
            return unpack(*(self._stack(name)[index] for name in stacks))

        return {
            f"{holder}.{index}.{role}.weight": functools.partial(read, index) for index in range(shapes[0][0])
        }

    def with_layers(
        self,
        unpack: Callable[[str, Mapping[str, Tensor]], qplug.Codes],
        marks: Collection[str],
        others: Collection[str] = (),
    ) -> Readers:
        """Give a reader for each tensor, but one for the codes of each layer that has one of `marks`.

        `unpack` gets the layer's name, and those of its tensors whose roles are in `marks` or `others`.
        """
        names = {plain_name(name): name for name in self.files}
        split = [name.rpartition(".")[::2] for name in names]
        layers: dict[str, list[str]] = {layer: [] for layer, role in split if role in marks}
        readers: Readers = {}
        for name, (layer, role) in zip(names.values(), split, strict=True):
            if layer in layers and (role in marks or role in others):
                layers[layer].append(role)
            else:
                readers[name] = functools.partial(self.read, name)

        def read(layer: str) -> qplug.Codes:
            return unpack(layer, {role: self.read(names[f"{layer}.{role}"]) for role in layers[layer]})

        if twice := [name for layer in layers if (name := f"{layer}.weight") in readers]:
            raise qplug.CheckpointError(f"{twice[0]!r} is stored both packed and plain")
        return readers | {f"{layer}.weight": functools.partial(read, layer) for layer in layers}


def required(
    tensors: Mapping[str, Tensor], role: str, *shape: int | None, dtype: torch.dtype | None = None
) -> Tensor:
    """Give a layer's tensor, or raise `ValueError`. A size of `None` is any, and no dtype any float."""
    if (tensor := tensors.get(role)) is None:
        raise ValueError(f'its "{role}" is missing')
    fits = tensor.ndim == len(shape) and all(
        wanted in (None, size) and size for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits or not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f'its "{role}" must be {dtype or "floats"} [{sizes}], but is {tensor.dtype} {list(tensor.shape)}'
        )
    return tensor


def unhonoured(scheme: str) -> qplug.CheckpointError:
    return qplug.CheckpointError(
        f"qplug cannot honour {scheme}; start from the float model or another checkpoint"
    )


def stored_model(folder: Path, tensors: Readers) -> qplug.StoredModel:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        for name in ("quantization_config", "compression_config", "transformers_weights"):
            vars(part).pop(name, None)
    has_settings = (folder / "generation_config.json").is_file()
    generation = transformers.GenerationConfig.from_pretrained(folder) if has_settings else None
    return qplug.StoredModel(config, tensors, generation)


def _weight_files(folder: Path) -> list[Path]:
    """AutoGPTQ names its files after the scheme."""
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    usual = folder / f"{_WEIGHTS}.index.json"
    indexes = [usual] if usual.is_file() else sorted(folder.glob("*.safetensors.index.json"))
    if len(indexes) == 1:
        return [
            folder / name
            for name in dict.fromkeys(json.loads(indexes[0].read_bytes())["weight_map"].values())
        ]
    if len(files := sorted(folder.glob("*.safetensors"))) == 1:
        return files
    raise qplug.CheckpointError(
        f"{folder} has neither {_WEIGHTS} nor {usual.name}; qplug reads codes only from safetensors files"
    )
