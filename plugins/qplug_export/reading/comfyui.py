"""Finds the denoiser in one of ComfyUI's files, and gives its tensors and codes under diffusers' names."""

from __future__ import annotations

import functools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import qplug
from qplug_export.comfyui import schemes
from qplug_export.comfyui.container import CONFIGURATION
from qplug_export.comfyui.families import FAMILIES, LISTED
from qplug_export.comfyui.family import Family
from qplug_export.comfyui.schemes import MARKER, WEIGHT_ONLY, Marker
from qplug_export.reading.folder import Readers, unhonoured
from qplug_kernels.int8.weights import K_ALIGNMENT

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "")
_LISTED_MARKERS = "_quantization_metadata"
# An old file has this tensor in place of markers. It has two numbers if no layer's inputs are rounded.
_OLD_MARK = "scaled_fp8"
# The roles of a scaled layer's tensors, by their new and their old names.
_ROLES = {role: role for role in ("weight", "weight_scale", "weight_scale_2")} | {
    "scale_weight": "weight_scale"
}
_INPUT_SCALES = ("input_scale", "scale_input")
_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_model(path: Path) -> qplug.StoredModel | None:
    """Give `None` for a file of plain weights, and for one whose scales are another tool's."""
    try:
        file: Any = safe_open(path, framework="pt", backend="pread")
    except (OSError, SafetensorError) as error:
        raise qplug.CheckpointError(
            f"cannot load {path}, which is damaged, so fetch it again: {error}"
        ) from error
    names, metadata = set(file.keys()), file.metadata() or {}
    roles = {name.rpartition(".")[2] for name in names}
    is_comfys = roles & {MARKER, _OLD_MARK, "scale_weight"} or metadata.keys() & {
        _LISTED_MARKERS,
        CONFIGURATION,
    }
    for family in FAMILIES:
        for prefix in _PREFIXES:
            if all(prefix + mark in names for mark in family.marks):
                return (
                    _Denoiser(file, family, prefix).stored(path)
                    if is_comfys or "weight_scale" in roles
                    else None
                )
    if is_comfys:
        raise qplug.CheckpointError(
            f"{path} has ComfyUI's scaled weights, which qplug reads only for {LISTED}; "
            "give its 16-bit original"
        )
    return None


class _Denoiser:
    """All names here are ComfyUI's, without the prefix."""

    def __init__(self, file: Any, family: Family, prefix: str) -> None:
        self._file, self._family, self._prefix = file, family, prefix
        self._metadata, names = file.metadata() or {}, file.keys()
        self._others = [name for name in names if not name.startswith(prefix)]
        slices = {
            name.removeprefix(prefix): file.get_slice(name) for name in names if name.startswith(prefix)
        }
        self._dtypes = {name: each.get_dtype() for name, each in slices.items()}
        self._shapes = {name: each.get_shape() for name, each in slices.items()}
        self._markers = {layer: marker for layer in self._layers() if (marker := self._marker(layer))}
        for layer, marker in self._markers.items():
            shape, dtype = self._shapes[f"{layer}.weight"], self._dtypes[f"{layer}.weight"]
            # Such a byte holds two weights.
            if shape and (marker["format"], dtype) == (schemes.NVFP4, "U8"):
                shape[-1] *= 2
        # The parts of a joined layer are asked for nearly in turn.
        self._whole = functools.lru_cache(maxsize=2)(self._read_whole)

    def stored(self, path: Path) -> qplug.StoredModel:
        readers: Readers = {}
        for name in filter(self._is_models, self._shapes):
            parts = self._family.own_names(name)
            for index, part in enumerate(parts):
                if part in readers:
                    raise qplug.CheckpointError(f"{name!r} and another tensor both stand for {part!r}")
                readers[part] = functools.partial(self._read_part, name, index, len(parts))
        config = self._configuration() | {"_name_or_path": path.stem}
        return qplug.StoredModel(
            config, readers, companions=dict, warnings=tuple(self._warnings()), dtype=self._dtype()
        )

    def _layers(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self._shapes if name.endswith(".weight")]

    def _is_models(self, name: str) -> bool:
        layer, _, role = name.rpartition(".")
        is_of_scheme = role != "weight" and role in (*_ROLES, *_INPUT_SCALES, MARKER)
        if is_of_scheme and f"{layer}.weight" not in self._shapes:
            raise _missing(f"{layer}.weight")
        # Some old files give every layer an input scale, which a float layer does not use.
        return not (is_of_scheme or name in (_OLD_MARK, *self._family.flags, *self._family.ignored))

    @functools.cached_property
    def _listed(self) -> dict[str, Any]:
        """The markers in the file's metadata, which name their layers with or without the prefix."""
        try:
            layers = json.loads(self._metadata.get(_LISTED_MARKERS, '{"layers": {}}'))["layers"]
            return {name.removeprefix(self._prefix): marker for name, marker in layers.items()}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise qplug.CheckpointError(
                f'{_LISTED_MARKERS!r} must be JSON with an object "layers"'
            ) from error

    def _marker(self, layer: str) -> Marker | None:
        """Give the marker with its "params" among its own fields, or `None` for a layer of plain floats."""
        try:
            if layer in self._listed:
                marker = self._listed[layer]
            elif f"{layer}.{MARKER}" in self._shapes:
                marker = json.loads(self._tensor(f"{layer}.{MARKER}").numpy().tobytes().rstrip(b"\0"))
            else:
                return self._implied_marker(layer)
            marker = {"format": marker} if isinstance(marker, str) else {**marker.get("params", {}), **marker}
            scheme = marker["format"]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise qplug.CheckpointError(f'the {MARKER} of {layer!r} must be JSON with a "format"') from error
        if scheme not in schemes.SCHEMES:
            raise unhonoured(f"ComfyUI's scheme {scheme!r}, which {layer!r} has")
        if f"{layer}.pre_quant_scale" in self._shapes:
            raise unhonoured(f"the pre_quant_scale of {layer!r}")
        try:
            schemes.rotation_size(marker)
        except ValueError as error:
            raise qplug.CheckpointError(f"cannot read {layer!r}: {error}") from error
        return marker

    def _implied_marker(self, layer: str) -> Marker | None:
        if not any(f"{layer}.{role}" in self._shapes for role in _ROLES if role != "weight"):
            return None
        # Integers might be rotated, and bytes might be any floats.
        if "F" not in self._dtypes[f"{layer}.weight"]:
            raise _missing(f"{layer}.{MARKER}")
        return {"format": schemes.E4M3, WEIGHT_ONLY: self._shapes.get(_OLD_MARK) == [2]}

    def _configuration(self) -> dict[str, Any]:
        try:
            if CONFIGURATION in self._metadata:
                return dict(json.loads(self._metadata[CONFIGURATION]))
            return self._family.configuration(self._shapes)
        except KeyError as error:
            raise _missing(error.args[0]) from error
        except (ValueError, TypeError, IndexError) as error:
            raise qplug.CheckpointError(
                f"the file has no valid configuration of {self._family.name}: {error}"
            ) from error

    def _dtype(self) -> torch.dtype:
        """A 16-bit model may keep many tensors in FP32. BF16 holds 8-bit floats exactly."""
        plain = Counter(
            dtype
            for name, dtype in self._dtypes.items()
            if self._is_models(name) and name.removesuffix(".weight") not in self._markers
        )
        halves = [_HALVES[dtype] for dtype, _ in plain.most_common() if dtype in _HALVES]
        return next(
            iter(halves), torch.bfloat16 if any(each.startswith("F8") for each in plain) else torch.float32
        )

    def _warnings(self) -> Iterator[str]:
        notes: dict[str, list[str]] = {}
        for layer, marker in self._markers.items():
            if note := self._note(layer, marker):
                notes.setdefault(note, []).append(layer)
        for note, layers in notes.items():
            yield f"{len(layers)} layers, such as {layers[0]!r}, {note}"
        if self._others:
            yield f"only the denoiser was read, without {len(self._others)} tensors like {self._others[0]!r}"

    def _note(self, layer: str, marker: Marker) -> str | None:
        scheme, dtype = marker["format"], self._dtypes[f"{layer}.weight"]
        if not schemes.is_held(marker, is_e4m3=dtype == "F8_E4M3" or (dtype, scheme) == ("U8", schemes.E4M3)):
            kind = (
                "rotated INT8 with 16-bit inputs"
                if scheme == schemes.INT8
                else "scaled floats other than E4M3"
            )
            return f"were decoded to floats, since no layer of qplug's holds {kind}"
        if (size := schemes.rotation_size(marker)) not in (None, K_ALIGNMENT):
            return (
                f"rotate blocks of {size} inputs, and qplug's kernels only of {K_ALIGNMENT}; their codes are "
                "kept, but they take one more product and are not fused"
            )
        if marker.get(WEIGHT_ONLY) or scheme == schemes.INT8:
            return None
        if scheme == schemes.NVFP4:
            return "run with 16-bit inputs here, which ComfyUI may round to 4 bits"
        return "round each row of their inputs by its own scale here, where ComfyUI uses a fixed one"

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(self._prefix + name)
        return tensor

    def _read_whole(self, name: str) -> Tensor | qplug.Codes:
        if (marker := self._markers.get(layer := name.removesuffix(".weight"))) is None:
            tensor = self._tensor(name)
            # ComfyUI takes 8-bit floats without a scale as they are.
            return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
        present = (role for role in _ROLES if f"{layer}.{role}" in self._shapes)
        try:
            return schemes.from_tensors(
                {_ROLES[role]: self._tensor(f"{layer}.{role}") for role in present}, marker
            )
        except ValueError as error:
            raise qplug.CheckpointError(f"cannot read {layer!r}: {error}") from error

    def _read_part(self, name: str, index: int, count: int) -> Tensor | qplug.Codes:
        """Give the rows of one of the `count` layers that are stored as one."""
        if count == 1 and not self._family.is_swapped(name):
            return self._read_whole(name)
        weight = f"{name.rpartition('.')[0]}.weight"
        if len(self._shapes.get(weight, ())) != 2 or not self._shapes[name]:
            raise qplug.CheckpointError(f"{weight!r} must be a matrix, with a vector as its bias")
        size = self._shapes[weight][1]

        def rows(tensor: Tensor) -> Tensor:
            if count == 1:
                return torch.cat(tensor.chunk(2)[::-1])
            return tensor[index * size : (index + 1) * size if index + 1 < count else None]

        whole = self._read_whole(name) if name != weight else self._whole(name)
        return rows(whole) if isinstance(whole, Tensor) else whole.map_rows(rows)


def _missing(name: str) -> qplug.CheckpointError:
    return qplug.CheckpointError(f"the checkpoint lacks {name!r}; fetch it again")
