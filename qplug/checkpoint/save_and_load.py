"""`qplug.save` and `qplug.load`. docs/reference/checkpoints.md describes the format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint import libraries, sentence_files, unused_tensors
from qplug.checkpoint.contents import LibraryCall, foreseen_files, write_contents
from qplug.checkpoint.folder import check_destination, is_interrupted, is_saved, latest_save, replacing
from qplug.checkpoint.fused_projections import fuse_as_saved
from qplug.checkpoint.layers import finalize_loaded, find_loaders, rebuild_layer
from qplug.checkpoint.library_form import METHOD, is_holder_guard, without_guard
from qplug.checkpoint.manifest import Manifest, ModelEntry, read_manifest, verify_files, verify_manifest
from qplug.checkpoint.ownership import check_vacant
from qplug.checkpoint.plain_attributes import assign_attributes
from qplug.checkpoint.reading.finding import find_stored, local_path, quantization_method
from qplug.checkpoint.state import assign_state, check_fit, owner_of
from qplug.checkpoint.tensor_files import read_tensors
from qplug.checkpoint.unsealed import companion_roles, find_unsealed, load_unsealed
from qplug.compress.holders import opened_as_saved
from qplug.compress.walk import find_layers, require_module
from qplug.errors import CheckpointError, explained
from qplug.inputs.components import Components, with_model
from qplug.layers.loader import Loader
from qplug.stored_model import StoredModel


def save(
    model: nn.Module, folder: str | os.PathLike[str], *, companions: Mapping[str, Any] | None = None
) -> None:
    """Write a model to a folder that is new, is empty or holds an earlier save. It is all or nothing.

    It overwrites only what an earlier save wrote, and moves an earlier recipe or report to a subfolder.

    companions: what to save with it, by role: "tokenizer", "processor", "pipeline" (the diffusers
        pipeline that `model` is a component of), or "sentence_transformer" (the `SentenceTransformer` that
        holds `model`, or the folder of one). A plain `SentenceTransformer` given as `model` keeps its
        pooling and further layers without that. Tensors of the model's checkpoint that its class does not
        load are saved too, unless the role "unused_tensors" gives others by name, or `{}` for none.
    """
    write_checkpoint(model, Path(folder), companions or {}, keep_results=False)


def write_checkpoint(
    model: nn.Module,
    folder: Path,
    companions: Mapping[str, Any],
    *,
    keep_results: bool,
    call: LibraryCall | None = None,
) -> None:
    """Save. With `keep_results`, the recipe and the report in the folder are this model's, and stay."""
    model, companions = _subject(model, companions)
    with (
        explained(f"cannot save to {folder}"),
        replacing(folder, keep_results=keep_results, shares_folder=call is not None) as staging,
    ):
        write_contents(staging, model, companions, call)


def check_saveable(model: nn.Module, folder: Path, companions: Mapping[str, Any]) -> None:
    """Raise now what `save` would raise after the model is compressed, for its folder or its companions."""
    model, companions = _subject(model, companions)
    check_destination(folder)
    with explained(f"cannot save to {folder}"):
        names = foreseen_files(model, companions)
        # Held from now on, since their folder may be gone when the work is done.
        unused_tensors.keep(model, unused_tensors.unused_tensors(model))
        if folder.is_dir() and not is_interrupted(folder):
            check_vacant(folder, names, read_manifest(folder).files if is_saved(folder) else ())


def _subject(model: nn.Module, companions: Mapping[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """Find the model whose tensors are written, and make what holds it a companion."""
    require_module(model)
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    given = {role: value for role, value in companions.items() if value is not None}
    if (inner := sentence_files.inner_model(model)) is not None:
        return inner, {sentence_files.ROLE: model, **given}
    if isinstance(model, Components) and "pipeline" in given:
        return next(model.children()), given | {"pipeline": with_model(given["pipeline"], model)}
    return model, given


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    config: Mapping[str, Any] | None = None,
) -> nn.Module:
    """The saved model, in evaluation mode.

    folder: what `qplug.save` or `save_pretrained` wrote, or the hub name of such a folder. It may also be
        another tool's checkpoint that a format plugin reads, such as a `.gguf` file, whose codes are kept.
    model: the uncompressed model to load into, with any values or on the meta device. Needed unless the
        model's class is one of transformers' or diffusers' own. A load that is refused leaves it unchanged.
    device: by default that of `model`, or else the CPU.
    dtype: that of the float tensors, and by default the one that they were saved in.
    config: for a single file of a diffusers model, a configuration in place of the one that its tensors
        suggest, as the class's `load_config` gives it.

    The folder may be read-only, and its files may be links, as in the hub's cache. Raises `CheckpointError`
    for a damaged file, a newer format, a backend that is not installed, or a tensor that does not fit.
    """
    with explained(f"cannot load {folder}"), torch.inference_mode(False), torch.no_grad():
        local = local_path(folder)
        stored = _of_another_tool(local)
        if config is not None and not (stored and isinstance(stored.config, Mapping)):
            raise CheckpointError(f"{folder} has its own configuration, and takes no config=")
        if stored:
            from qplug.checkpoint.reading.assembly import assemble

            if model is not None:
                raise CheckpointError(f"{folder} is another tool's checkpoint, and takes no model=")
            stored = stored if config is None else replace(stored, config=dict(config))
            return assemble(stored, torch.device(device or "cpu"), dtype)
        with latest_save(local) as path:
            if entry := find_unsealed(path):
                return _cast(load_unsealed(path, entry, model, device), dtype)
            manifest = read_manifest(path)
            loaders = find_loaders(manifest.layers, manifest.backends)
            verify_manifest(path)
            verify_files(path, manifest.files, _own_files(manifest))
            if model is None:
                model = libraries.build_skeleton(path, manifest.model)
            require_module(model)
            target = _device_of(model) if device is None else torch.device(device)
            tensors = read_tensors((path / name for name in manifest.tensor_files), target)
            unused = unused_tensors.map_saved(path / name for name in _own_files(manifest))
        tensors |= {alias: tensors[first] for alias, first in manifest.ties.items()}
        may_be_held = sentence_files.ROLE in manifest.companions or manifest.shares_folder
        inner = (sentence_files.inner_model(model) if may_be_held else None) or model
        fuse_as_saved(inner, manifest.fused_projections)
        with opened_as_saved(inner, manifest.layers, manifest.aliases):
            _restore(inner, manifest, loaders, tensors, target)
        unused_tensors.keep(inner, unused)
        finalize_loaded(model.eval(), loaders.values())
    return _cast(model, dtype)


def load_companions(folder: str | os.PathLike[str], model: nn.Module) -> dict[str, Any]:
    """What was saved with a model, by role. A pipeline is built around `model`, on the same device."""
    with explained(f"cannot load the companions in {folder}"):
        local = local_path(folder)
        stored = _of_another_tool(local)
        if stored and stored.companions:
            return dict(stored.companions())
        with latest_save(local) as path:
            if entry := ModelEntry("transformers", "", ".", None) if stored else find_unsealed(path):
                roles, variant = companion_roles(path), None
            else:
                manifest = read_manifest(path)
                verify_manifest(path)
                verify_files(path, manifest.files, sorted(manifest.files.keys() - _own_files(manifest)))
                entry, variant = manifest.model, manifest.variant
                roles = companion_roles(path) if manifest.shares_folder else manifest.companions
            known = (role for role in roles if role in libraries.ROLES)
            return {role: libraries.read_companion(path, role, model, entry, variant) for role in known}


def _of_another_tool(path: Path) -> StoredModel | None:
    if path.suffix in (".gguf", ".safetensors") and not path.exists():
        raise CheckpointError(f"there is no file {path}")
    if is_saved(path) or not path.exists():
        return None
    stored = find_stored(path)
    if stored is None and path.is_file():
        raise CheckpointError(
            f"no plugin reads {path}; name the folder of a save, or load plain weights with their own library"
        )
    if stored is None and (method := quantization_method(path)) not in (None, METHOD):
        raise CheckpointError(f"{path} was quantized as {method!r}, which no installed plugin reads")
    return stored


def _cast(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """A needless cast would also reach the buffers that a library keeps in FP32."""
    return model if dtype in (None, getattr(model, "dtype", None)) else model.to(dtype=dtype)


def _own_files(manifest: Manifest) -> list[str]:
    """The model's files, as against its companions'."""
    configs = (Path(manifest.model.config_folder, name).as_posix() for name in libraries.CONFIGS)
    stem = Path(manifest.model.config_folder, unused_tensors.STEM).as_posix()
    unused = (name for name in manifest.files if name.startswith(stem))
    return [*(name for name in configs if name in manifest.files), *manifest.tensor_files, *unused]


def _device_of(model: nn.Module) -> torch.device:
    real = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    return next(real, torch.device("cpu"))


def _restore(
    model: nn.Module,
    manifest: Manifest,
    loaders: Mapping[str, Loader],
    tensors: Mapping[str, Tensor],
    device: torch.device,
) -> None:
    sites = find_layers(model)
    if absent := manifest.layers.keys() - sites.keys():
        raise CheckpointError(
            f"the model has no layer {min(absent)!r}; "
            "pass the model that was saved, adapters included, as qplug.load(folder, model=skeleton)"
        )
    by_layer: dict[str, dict[str, Tensor]] = {
        alias: {} for name in manifest.layers for alias in sites[name].names
    }
    others = {}
    for key, tensor in tensors.items():
        if is_holder_guard(key, tensors) and tensor.shape == (1,):
            continue
        if (owner := owner_of(key, by_layer)) is None:
            others[key] = tensor
        else:
            by_layer[owner][key.removeprefix(f"{owner}.")] = tensor
    if manifest.format_version > 1:
        by_layer = {name: without_guard(stored) for name, stored in by_layer.items()}
    replacements = {
        name: rebuild_layer(sites[name], entry, loaders[name], by_layer[name], device)
        for name, entry in manifest.layers.items()
    }
    check_fit(model, others, manifest.transient, by_layer)
    # Nothing below can be refused, so the model changes only now.
    attributes = {name: others.pop(name) for name in manifest.attributes}
    assign_state(model, others, device)
    assign_attributes(model, attributes, device, only_empty=manifest.model.library is not None)
    for name, module in replacements.items():
        sites[name].put(module)
