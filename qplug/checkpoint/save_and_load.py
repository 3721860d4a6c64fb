"""`qplug.save` and `qplug.load`. docs/reference/checkpoints.md describes the format."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint import libraries, sentence_files, unused_tensors
from qplug.checkpoint.folder import latest_save, replacing
from qplug.checkpoint.layers import (
    finalize_loaded,
    find_loaders,
    rebuild_layer,
)
from qplug.checkpoint.library_form import describe_model, is_holder_guard, with_guards, without_guard
from qplug.checkpoint.manifest import (
    FORMAT_VERSION,
    Manifest,
    describe_file,
    read_manifest,
    verify_files,
    verify_manifest,
    write_manifest,
)
from qplug.checkpoint.state import assign_state, check_fit, collect_state, owner_of
from qplug.checkpoint.tensor_files import read_tensors, split_ties, write_tensors
from qplug.checkpoint.unsealed import companion_roles, find_unsealed, load_unsealed
from qplug.compress.holders import opened_as_saved
from qplug.compress.walk import find_layers, require_module
from qplug.errors import CheckpointError, QplugError, one_line
from qplug.inputs.components import Components, with_model
from qplug.layers.loader import Loader

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def save(
    model: nn.Module, folder: str | os.PathLike[str], *, companions: Mapping[str, Any] | None = None
) -> None:
    """Write a model to a folder that is new, is empty or holds an earlier save. It is all or nothing.

    It overwrites only what an earlier save wrote, and moves an earlier recipe or report to a subfolder.

    companions: what to save with it, by role: "tokenizer", "processor", "pipeline" (the diffusers
        pipeline that `model` is a component of), or "sentence_transformer" (the `SentenceTransformer` that
        holds `model`, or the folder of one). A plain `SentenceTransformer` given as `model` keeps its
        pooling and further layers without that.
    """
    write_checkpoint(model, Path(folder), companions or {}, keep_results=False)


def write_checkpoint(
    model: nn.Module, folder: Path, companions: Mapping[str, Any], *, keep_results: bool
) -> None:
    """`save`. With `keep_results`, the recipe and the report in the folder are this model's, and stay."""
    require_module(model)
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    companions = {role: value for role, value in companions.items() if value is not None}
    if (inner := sentence_files.inner_model(model)) is not None:
        model, companions = inner, {sentence_files.ROLE: model, **companions}
    if isinstance(model, Components) and "pipeline" in companions:
        model, companions["pipeline"] = next(model.children()), with_model(companions["pipeline"], model)
    with _explained(f"cannot save to {folder}"), replacing(folder, keep_results=keep_results) as staging:
        given = companions.pop(unused_tensors.ROLE, None)
        unused = unused_tensors.unused_tensors(model) if given is None else given
        state, transient = collect_state(model)
        saved = describe_model(model)
        entry = libraries.write_model_config(staging, model, companions.get("pipeline"), saved)
        libraries.write_companions(staging, model, companions)
        tensor_files, ties = _write_state(staging, entry.config_folder, model, state, transient)
        if unused:
            write_tensors(staging / entry.config_folder, unused_tensors.STEM, unused)
        paths = sorted(path for path in staging.rglob("*") if path.is_file())
        writers = ["qplug-quant", "torch", *filter(None, [entry.library])]
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            written_by={name: importlib.metadata.version(name) for name in writers},
            model=entry,
            companions=list(companions),
            backends=saved.backends,
            layers=saved.layers,
            ties=ties,
            transient=transient,
            tensor_files=[path.relative_to(staging).as_posix() for path in tensor_files],
            files={path.relative_to(staging).as_posix(): describe_file(path) for path in paths},
            aliases=saved.aliases,
        )
        write_manifest(staging, manifest)


def _write_state(
    folder: Path, subfolder: str, model: nn.Module, state: Mapping[str, Tensor], transient: list[str]
) -> tuple[list[Path], dict[str, str]]:
    """The tensor files and the ties. The libraries would complain of transient buffers, so those go apart."""
    buffers = {name: state[name] for name in transient}
    stored = with_guards(model, {name: tensor for name, tensor in state.items() if name not in buffers})
    distinct, ties = split_ties(stored)
    distinct |= {name: stored[name] for name in libraries.ties_unknown_to_library(model, ties)}
    paths = write_tensors(folder / subfolder, libraries.weights_stem(model), distinct)
    if buffers:
        distinct, buffer_ties = split_ties(buffers)
        paths += write_tensors(folder, "qplug-buffers", distinct)
        ties |= buffer_ties
    return paths, ties


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
) -> nn.Module:
    """The saved model, in evaluation mode and in the dtypes that it was saved in.

    folder: what `qplug.save` or `save_pretrained` wrote, or the hub name of such a folder.
    model: the uncompressed model to load into, with any values or on the meta device. Needed unless the
        model's class is one of transformers' or diffusers' own. A load that is refused leaves it unchanged.
    device: by default that of `model`, or else the CPU.

    The folder may be read-only, and its files may be links, as in the hub's cache. Raises `CheckpointError`
    for a damaged file, a newer format, a backend that is not installed, or a tensor that does not fit.
    """
    with (
        _explained(f"cannot load {folder}"),
        latest_save(_local(folder)) as path,
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        if entry := find_unsealed(path):
            return load_unsealed(path, entry, model, device)
        manifest = read_manifest(path)
        loaders = find_loaders(manifest.layers, manifest.backends)
        verify_manifest(path)
        verify_files(path, manifest, _own_files(manifest))
        if model is None:
            model = libraries.build_skeleton(path, manifest.model)
        require_module(model)
        target = _device_of(model) if device is None else torch.device(device)
        tensors = read_tensors((path / name for name in manifest.tensor_files), target)
        tensors |= {alias: tensors[first] for alias, first in manifest.ties.items()}
        inner = sentence_files.inner_model(model) if sentence_files.ROLE in manifest.companions else None
        with opened_as_saved(inner or model, manifest.layers, manifest.aliases):
            _restore(inner or model, manifest, loaders, tensors, target)
        unused_tensors.keep_unused(inner or model, (path / name for name in _own_files(manifest)))
        finalize_loaded(model.eval(), loaders.values())
    return model


def load_companions(folder: str | os.PathLike[str], model: nn.Module) -> dict[str, Any]:
    """What was saved with a model, by role. A pipeline is built around `model`, on the same device."""
    with _explained(f"cannot load the companions in {folder}"), latest_save(_local(folder)) as path:
        if entry := find_unsealed(path):
            roles = companion_roles(path)
        else:
            manifest = read_manifest(path)
            verify_manifest(path)
            verify_files(path, manifest, sorted(manifest.files.keys() - _own_files(manifest)))
            entry, roles = manifest.model, [role for role in manifest.companions if role in libraries.ROLES]
        return {role: libraries.read_companion(path, role, model, entry) for role in roles}


def _local(folder: str | os.PathLike[str]) -> Path:
    """A text of the form org/name is a hub name, unless there is such a folder."""
    if not (isinstance(folder, str) and _HUB_NAME.fullmatch(folder)) or Path(folder).exists():
        return Path(folder)
    from huggingface_hub import snapshot_download

    with _explained(f"{folder} is no folder, and the hub did not give it"):
        return Path(snapshot_download(folder))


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
    assign_state(model, others, device)
    for name, module in replacements.items():
        sites[name].put(module)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """Libraries and file systems raise all kinds of errors, and callers should need to catch only one."""
    try:
        yield
    except QplugError:
        raise
    except Exception as error:
        raise CheckpointError(f"{action}: {one_line(error)}") from error
