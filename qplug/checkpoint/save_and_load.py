"""`qplug.save` and `qplug.load`. docs/checkpoints.md describes the format."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint import libraries
from qplug.checkpoint.folder import latest_save, replacing
from qplug.checkpoint.layers import (
    Loader,
    check_rebuilds,
    describe_layer,
    find_loaders,
    rebuild_layer,
)
from qplug.checkpoint.manifest import (
    Manifest,
    describe_file,
    read_manifest,
    verify_files,
    verify_manifest,
    write_manifest,
)
from qplug.checkpoint.state import assign_state, check_fit, collect_state, owner_of
from qplug.checkpoint.tensor_files import read_tensors, split_ties, write_tensors
from qplug.compress.replace import fuse_model
from qplug.compress.walk import find_layers, require_module
from qplug.errors import CheckpointError, QplugError, one_line
from qplug.layers.label import compressed_layers


def save(
    model: nn.Module, folder: str | os.PathLike[str], *, companions: Mapping[str, Any] | None = None
) -> None:
    """Write a model to a folder that is new, is empty or holds an earlier save. It is all or nothing.

    It overwrites only what an earlier save wrote, and moves an earlier recipe or report to a subfolder.

    companions: what to save with it, by role: "tokenizer", "processor", or "pipeline" (the diffusers
        pipeline that `model` is a component of).
    """
    write_checkpoint(model, Path(folder), companions or {}, keep_results=False)


def write_checkpoint(
    model: nn.Module, folder: Path, companions: Mapping[str, Any], *, keep_results: bool
) -> None:
    """`save`. With `keep_results`, the recipe and the report in the folder are this model's, and stay."""
    require_module(model)
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    companions = {role: value for role, value in companions.items() if value is not None}
    with _explained(f"cannot save to {folder}"), replacing(folder, keep_results=keep_results) as staging:
        layers = {name: describe_layer(module, label) for name, module, label in compressed_layers(model)}
        loaders = find_loaders(layers, {})
        state, transient = collect_state(model)
        for name, module, label in compressed_layers(model):
            check_rebuilds(module, name, label, loaders[name])
        distinct, ties = split_ties(state)
        entry = libraries.write_model_config(staging, model, companions.get("pipeline"))
        libraries.write_companions(staging, model, companions)
        tensor_files = write_tensors(staging, distinct)
        paths = sorted(path for path in staging.rglob("*") if path.is_file())
        writers = ["qplug-quant", "torch", *filter(None, [entry.library])]
        plugins = [loader.plugin for loader in loaders.values()]
        manifest = Manifest(
            written_by={name: importlib.metadata.version(name) for name in writers},
            model=entry,
            companions=list(companions),
            backends={plugin.name: f"{plugin.package}>={plugin.version}" for plugin in plugins},
            layers=layers,
            ties=ties,
            transient=transient,
            tensor_files=tensor_files,
            files={path.relative_to(staging).as_posix(): describe_file(path) for path in paths},
        )
        write_manifest(staging, manifest)


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
) -> nn.Module:
    """The saved model, in evaluation mode and in the dtypes that it was saved in.

    model: the uncompressed model to load into, with any values or on the meta device. Needed unless the
        model's class is one of transformers' or diffusers' own. A load that is refused leaves it unchanged.
    device: by default that of `model`, or else the CPU.
    """
    with (
        _explained(f"cannot load {folder}"),
        latest_save(Path(folder)) as path,
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        manifest = read_manifest(path)
        loaders = find_loaders(manifest.layers, manifest.backends)
        verify_manifest(path)
        verify_files(path, manifest, _own_files(manifest))
        if model is None:
            model = libraries.build_skeleton(path, manifest.model)
        require_module(model)
        target = _device_of(model) if device is None else torch.device(device)
        tensors = read_tensors(path, manifest.tensor_files, target)
        tensors |= {alias: tensors[first] for alias, first in manifest.ties.items()}
        _restore(model, manifest, loaders, tensors, target)
        model.eval()
        for loader in {id(loader): loader for loader in loaders.values()}.values():
            loader.plugin.hook.qplug_finalize_model(model=model, options=loader.options)
        fuse_model(model)
    return model


def load_companions(folder: str | os.PathLike[str], model: nn.Module) -> dict[str, Any]:
    """What was saved with a model, by role. A pipeline is built around `model`, on the same device."""
    with _explained(f"cannot load the companions in {folder}"), latest_save(Path(folder)) as path:
        manifest = read_manifest(path)
        verify_manifest(path)
        verify_files(path, manifest, sorted(manifest.files.keys() - _own_files(manifest)))
        roles = [role for role in manifest.companions if role in libraries.ROLES]
        return {role: libraries.read_companion(path, role, model, manifest.model) for role in roles}


def _own_files(manifest: Manifest) -> list[str]:
    """The model's files, as against its companions'."""
    configs = (Path(manifest.model.config_folder, name).as_posix() for name in libraries.CONFIGS)
    return [*(name for name in configs if name in manifest.files), *manifest.tensor_files]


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
        if (owner := owner_of(key, by_layer)) is None:
            others[key] = tensor
        else:
            by_layer[owner][key.removeprefix(f"{owner}.")] = tensor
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
