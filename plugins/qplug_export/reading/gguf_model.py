"""Gives a GGUF file's tensors under the names of transformers' model, by its architecture's description."""

from __future__ import annotations

import functools
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

import qplug
from qplug_export.gguf.architectures import architecture_in
from qplug_export.gguf.blocks import from_blocks
from qplug_export.gguf.description import Architecture, expert_of
from qplug_export.gguf.places import Part, Place, restored
from qplug_export.reading.gguf_files import FLOATS, Entry, read_parts
from qplug_export.reading.gguf_text import generation_config, tokenizer

_FREQUENCIES = "rope_freqs.weight"
_MAX_BYTES_AT_ONCE = 2**21
_BLOCK = re.compile(r"blk\.(\d+)\.")


def stored_model(path: Path) -> qplug.StoredModel:
    metadata, entries = read_parts(path)
    try:
        frequencies = entries.pop(_FREQUENCIES).read().float() if _FREQUENCIES in entries else None
        architecture = architecture_in(metadata, entries.keys(), frequencies)
    except KeyError as error:
        raise qplug.CheckpointError(f"{path} lacks the key {error}, which its architecture needs") from error
    except qplug.UsageError as error:
        raise qplug.CheckpointError(f"cannot read {path}: {error}") from error
    if frequencies is not None and frequencies.ne(1).any() and _FREQUENCIES not in architecture.constants():
        raise qplug.CheckpointError(
            f"transformers' {architecture.name} has no place for {_FREQUENCIES!r} of {path}"
        )
    config = architecture.whole
    config.name_or_path, config.dtype = _name(path), _dtype(entries)
    tensors = _Tensors(path, entries, architecture)
    return qplug.StoredModel(
        config,
        {key: functools.partial(tensors.read, key) for key in tensors.places},
        generation_config(metadata),
        lambda: {"tokenizer": tokenizer(metadata, path)},
        tensors.left_out(),
    )


def _name(path: Path) -> str:
    """Exports are named after the model, and add their own type."""
    return re.sub(
        r"([-._](I?Q\d\w*|B?F16|F32|[MN][XV]FP4\w*))?(-\d{5}-of-\d{5})?$", "", path.stem, flags=re.I
    )


def _dtype(entries: Mapping[str, Entry]) -> torch.dtype | None:
    """A file names no dtype, so its model takes that of most of its 16-bit tensors."""
    sizes = Counter[Kind]()
    for entry in entries.values():
        sizes[entry.kind] += entry.size
    narrow = [kind for kind, _ in sizes.most_common() if kind in (Kind.F16, Kind.BF16)]
    return FLOATS[narrow[0]] if narrow else torch.float32 if sizes.keys() == {Kind.F32} else None


class _Tensors:
    """`places` has, for each key of the model's state, where the file holds it."""

    def __init__(self, path: Path, entries: Mapping[str, Entry], architecture: Architecture) -> None:
        self._path, self._entries, self._architecture = path, entries, architecture
        self._warn_once = functools.cache(functools.partial(warnings.warn, stacklevel=1))
        self.places: dict[str, list[Place]] = {}
        with torch.device("meta"):
            kind = getattr(transformers, architecture.classes[0])
            skeleton = kind._from_config(architecture.whole, attn_implementation=None)
        for key, shape in _shapes(skeleton):
            if (places := self._found(key)) is not None:
                self._check_shapes(key, shape, places)
                self.places[key] = places
            elif key not in skeleton.all_tied_weights_keys and (wanted := architecture.places_of(key)):
                absent = next(each.name for each in wanted if each.name not in entries)
                raise qplug.CheckpointError(f"{path} lacks the tensor {absent!r}; fetch it again")
        self._used = {place.name for places in self.places.values() for place in places}

    def _found(self, key: str) -> list[Place] | None:
        places = self._architecture.places_of(key)
        if places and all(place.name in self._entries for place in places):
            return places
        # llama.cpp's converter may keep an expert's gate and up halves together.
        joined = places[0].name.replace("ffn_gate_exps", "ffn_gate_up_exps") if places[1:] else ""
        if joined in self._entries and joined != places[0].name:
            return [Place(joined, torch.cat([place.order for place in places if place.order is not None]))]
        return None

    def _check_shapes(self, key: str, shape: tuple[int, ...], places: list[Place]) -> None:
        """The first expert stands for all. A wrong shape would otherwise be cut to size as rows are moved."""
        if expert_of(key):
            return
        count = () if expert_of(key) is None else (self._architecture.metadata()["expert_count"],)
        for place in places:
            wanted: Any = place.apply(torch.empty(shape, device="meta"))
            found, needed = self._entries[place.name].shape, (*count, *wanted.shape)
            if _squeezed(found) != _squeezed(needed):
                raise qplug.CheckpointError(
                    f"{place.name!r} in {self._path} has the shape {list(found)}, "
                    f"but its keys need {list(needed)}"
                )

    def left_out(self) -> tuple[str, ...]:
        """Give a warning for what the model does without, and refuse any other tensor that has no place."""
        scales = {_scale_name(name) for name in self._used if self._entries[name].kind == Kind.NVFP4}
        depth = self._architecture.config.num_hidden_layers
        reasons: dict[str, str] = {}
        for name in sorted(self._entries.keys() - self._used - scales):
            if (block := _BLOCK.match(name)) and depth <= int(block[1]) and self._has_drafts():
                reasons.setdefault("transformers does not run the block that drafts tokens", name)
            elif name.replace(".input_scale", ".scale") in scales:
                reasons.setdefault("qplug does not round the inputs of NVFP4 layers", name)
            elif not self._is_spare(name):
                raise qplug.CheckpointError(
                    f"transformers' {self._architecture.classes[0]} has no place for {name!r} of {self._path}"
                )
        return tuple(
            f"{name!r} and its like are left out, since {reason}" for reason, name in reasons.items()
        )

    def _has_drafts(self) -> bool:
        return any(".nextn." in name for name in self._entries)

    def _is_spare(self, name: str) -> bool:
        """Gemma 4's files have keys and values even for the layers that read another's."""
        spare = re.fullmatch(r"blk\.(\d+)\.attn_([kv])(_norm)?\.weight", name)
        key = spare and f"model.layers.{spare[1]}.self_attn.{spare[2]}{spare[3] or '_proj'}.weight"
        return bool(key and self._architecture.leaves_out(key))

    def read(self, key: str) -> Part:
        pieces = [(place, self._piece(place.name, expert_of(key))) for place in self.places[key]]
        whole = restored(pieces)
        if isinstance(whole, Tensor) and (
            coded := [each.name for each, part in pieces if not isinstance(part, Tensor)]
        ):
            name = _BLOCK.sub("blk.*.", coded[0])
            self._warn_once(f"{name!r} was decoded to floats, since transformers' layout parts its groups")
        return whole

    def _piece(self, name: str, expert: int | None) -> Part:
        entry = self._entries[name]
        stored = entry.read(expert)
        if entry.kind in FLOATS:
            return stored
        scale = None
        if entry.kind == Kind.NVFP4 and _scale_name(name) in self._entries.keys() - self._used:
            scale = self._entries[_scale_name(name)].read().flatten()[[expert or 0]]
        codes = _codes(stored.view(-1, entry.row_bytes), entry.kind, scale)
        if not all(each is None or each.isfinite().all() for each in (codes.scales, codes.minimums)):
            raise ValueError(f"the scales of {name!r} in {entry.path} hold NaN or inf; fetch it again")
        return codes.map_rows(lambda rows: rows.unflatten(0, stored.shape[:-1] or (1,)))


def _codes(rows: Tensor, kind: Kind, scale: Tensor | None) -> qplug.Codes:
    """Unpack uint8 [N, bytes of a row] a few rows at a time, since unpacking makes several copies."""
    step = max(_MAX_BYTES_AT_ONCE // rows.shape[1], 1)
    first = from_blocks(rows[:step], kind, scale)
    if len(rows) <= step:
        return first
    whole = first.map_rows(lambda each: each.new_empty(len(rows), *each.shape[1:]))
    for start in range(0, len(rows), step):
        part = from_blocks(rows[start : start + step], kind, scale) if start else first
        for name, each in vars(part).items():
            if isinstance(each, Tensor):
                getattr(whole, name)[start : start + step] = each
    return whole


def _shapes(skeleton: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the keys of the model's state with their shapes, and stacked experts one by one as [N, K]."""
    for key, tensor in skeleton.state_dict().items():
        holder, _, name = key.rpartition(".")
        if not holder.endswith(".experts"):
            yield key, tuple(tensor.shape)
            continue
        shape = tuple(tensor.shape[1:])
        shape = shape[::-1] if skeleton.get_submodule(holder).is_transposed else shape
        role = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
        yield from ((f"{holder}.{index}.{role}", shape) for index in range(len(tensor)))


def _scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """llama-quantize drops leading axes of length 1."""
    return [size for size in shape if size != 1]
