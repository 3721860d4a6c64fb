"""Writes the files of one save into an empty folder, for `qplug.save` and for `save_pretrained` alike."""

from __future__ import annotations

import importlib.metadata
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qplug.checkpoint import libraries, unused_tensors
from qplug.checkpoint.library_form import describe_model, with_guards
from qplug.checkpoint.manifest import FORMAT_VERSION, Manifest, describe_files, write_manifest
from qplug.checkpoint.plain_attributes import collect_attributes
from qplug.checkpoint.state import collect_state, with_given_values
from qplug.checkpoint.tensor_files import Layout, split_ties, write_tensors


@dataclass(frozen=True)
class LibraryCall:
    """What a call of `save_pretrained` asks for. Such a save shares its folder with what is there."""

    layout: Layout
    state: Mapping[str, Tensor] | None = None


def write_contents(
    folder: Path, model: nn.Module, companions: Mapping[str, Any], call: LibraryCall | None
) -> None:
    companions, layout = dict(companions), call.layout if call else Layout()
    given = companions.pop(unused_tensors.ROLE, None)
    unused = dict(unused_tensors.unused_tensors(model) if given is None else given)
    state, buffers = collect_state(model)
    if call and call.state is not None:
        unused |= {name: tensor for name, tensor in call.state.items() if name not in state}
        state = with_given_values(model, state, call.state)
    attributes = collect_attributes(model)
    saved = describe_model(model)
    entry = libraries.write_model_config(folder, model, companions.get("pipeline"))
    libraries.write_companions(folder, model, companions, layout)

    home, stored = folder / entry.config_folder, with_guards(model, state)
    distinct, ties = split_ties(stored)
    distinct |= {name: stored[name] for name in libraries.ties_unknown_to_library(model, ties)}
    weights = write_tensors(home, libraries.weights_stem(model), distinct, layout)
    spare = write_tensors(home, unused_tensors.STEM, unused, Layout()) if unused else []
    # The libraries would complain of these, so they go apart.
    transient, transient_ties = split_ties(buffers | attributes)
    transient_files = write_tensors(folder, "qplug-buffers", transient, Layout()) if transient else []

    files = describe_files([*weights, *spare])
    if saved.groups and libraries.library_of(model):
        libraries.declare_layers(
            home, replace(saved, files={path.name: each for path, each in files.items()})
        )
    files |= describe_files([path for path in folder.rglob("*") if path.is_file() and path not in files])
    writers = ["qplug-quant", "torch", *filter(None, [entry.library])]
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        written_by={name: importlib.metadata.version(name) for name in writers},
        model=entry,
        companions=list(companions),
        backends=saved.backends,
        layers=saved.layers,
        ties=ties | transient_ties,
        transient=[*buffers, *attributes],
        tensor_files=[path.relative_to(folder).as_posix() for path in (*weights, *transient_files)],
        files={path.relative_to(folder).as_posix(): files[path] for path in sorted(files)},
        aliases=saved.aliases,
        attributes=list(attributes),
        fused_projections=saved.fused_projections,
        shares_folder=call is not None,
        variant=layout.variant,
    )
    write_manifest(folder, manifest)


def foreseen_files(model: nn.Module, companions: Mapping[str, Any]) -> list[str]:
    """Name the files that a save will have, but for numbered ones. Only the small ones are written to see."""
    pipeline = companions.get("pipeline")
    light = {role: each for role, each in companions.items() if role not in ("pipeline", unused_tensors.ROLE)}
    with tempfile.TemporaryDirectory(prefix="qplug-") as name:
        folder = Path(name)
        entry = libraries.write_model_config(folder, model, pipeline)
        libraries.write_companions(folder, model, light, Layout())
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if pipeline is not None:
        parts = (name for name, part in pipeline.components.items() if isinstance(part, nn.Module))
        names += ["model_index.json", *(f"{name}/config.json" for name in parts)]
    return [*names, Path(entry.config_folder, f"{libraries.weights_stem(model)}.safetensors").as_posix()]
