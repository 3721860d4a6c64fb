"""`qplug.export`: has a format's plugin write a compressed model for another runtime."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qplug.checkpoint import sentence_files
from qplug.checkpoint.export_folder import write_export
from qplug.checkpoint.model_card import CARD, model_card
from qplug.checkpoint.reading.embeddings import with_held_embeddings
from qplug.checkpoint.reading.floats import has_read_layers
from qplug.checkpoint.state import check_storable
from qplug.checkpoint.ties import true_ties
from qplug.checkpoint.unused_tensors import ROLE as UNUSED
from qplug.checkpoint.unused_tensors import added_tensors, unused_tensors
from qplug.codes import Codes
from qplug.compress.walk import find_layers, require_module
from qplug.errors import CheckpointError, FormatError, QplugError, UsageError, one_line
from qplug.export_format import ExportFormat
from qplug.inputs.batches import as_batch
from qplug.layers.label import LayerLabel, compressed_layers, label_of, spell_options
from qplug.records import Skip, Workload
from qplug.registry import FORMATS, Plugin, load_plugin
from qplug.variants.options import spell_value
from qplug.variants.resolve import resolve_variant

EXAMPLE = "example_inputs"


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: str,
    *,
    companions: Mapping[str, Any] | None = None,
) -> Path:
    """Write a compressed model for another runtime, from its stored codes. It is all or nothing.

    path: a new or empty folder. For a format that is one file, it may name that file, as "chat.gguf" does.
    format: "compressed-tensors", "gguf", "onnx", "comfyui", or a plugin's.
    companions: as `qplug.save` takes them, and "example_inputs": a batch for a format to trace the model on.

    A format's hooks get one more companion if the model's checkpoint has tensors that its class does not
    load, such as heads that draft tokens, or if tensors were added to it outside its `state_dict()`.
    `companions["unused_tensors"]` maps their names to those tensors, on the CPU and as they were. The format
    writes them or refuses. A caller who wants them left out passes `{}` in that role. If a head was tuned
    apart from the table that it was tied to, the hooks see `tie_word_embeddings=False` in the configuration.

    A folder gets a model card, README.md. Returns the one file beside it, or else the folder. Raises
    `FormatError` for layers that the format cannot hold.
    """
    require_module(model)
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if (inner := sentence_files.compressed_part(model)) is not None:
        model, companions = inner, {sentence_files.ROLE: model, **(companions or {})}
    plugin = load_plugin(FORMATS, format)
    if not any(compressed_layers(model)):
        raise UsageError(
            "the model has no compressed layer to export; call qplug.quantize first, as float if need be"
        )
    return write_model(for_format(model, plugin, companions or {}), Path(path), plugin, companions or {})


def for_format(model: nn.Module, plugin: Plugin, companions: Mapping[str, Any]) -> nn.Module:
    """Give a model that was read from another tool's codes as the format takes it, and any other as it is."""
    if not has_read_layers(model):
        return model
    return with_held_embeddings(model, plugin.name, describe_format(plugin, model, companions))


def write_model(
    model: nn.Module,
    path: Path,
    plugin: Plugin,
    companions: Mapping[str, Any],
    calibration: str | None = None,
) -> Path:
    """Do the work of `export`, for a float model too. `calibration` describes the data for the model card."""
    names: list[str] = []

    def write(staging: Path) -> None:
        names.extend(fill_folder(model, staging, plugin, companions, calibration))
        # A path that names the one file has no place beside it, so that file holds the card.
        if [Path(name).suffix for name in names] == [path.suffix] and path.suffix and not path.is_dir():
            (staging / CARD).unlink()

    check_storable(model.state_dict())
    try:
        write_export(path, write)
    except FormatError as reason:
        advice = _advice(plugin, model, companions)
        raise FormatError(f"{plugin.name} cannot hold this model: {reason}; {advice}") from reason
    except QplugError:
        raise
    except Exception as error:
        raise CheckpointError(f"cannot export to {path}: {one_line(error)}") from error
    return path / names[0] if len(names) == 1 and path.is_dir() else path


def fill_folder(
    model: nn.Module, folder: Path, plugin: Plugin, companions: Mapping[str, Any], calibration: str | None
) -> list[str]:
    """Write the format's files into an empty folder and give their names. The model card goes beside them."""
    further = _for_hooks(model, companions)
    described = describe_format(plugin, model, companions)
    serving = described.serving if described else ""
    card = model_card(model, plugin.name, serving, calibration, companions.get("pipeline"))
    if unused := _Watched(further.get(UNUSED, {})):
        further[UNUSED] = unused
    layers = _LayerCodes(model, described)
    with torch.no_grad(), true_ties(model):
        plugin.hook.qplug_write_format(
            model=model,
            layers=layers,
            companions=further,
            destination=folder,
            card=card,
            example=companions.get(EXAMPLE),
        )
    if sentence_files.ROLE in further and (folder / "config.json").exists():
        sentence_files.export(folder, further[sentence_files.ROLE])
    elif sentence_files.ROLE in further:
        warnings.warn(f"{plugin.name} left out sentence-transformers' pooling and prompts", stacklevel=2)
    if unread := sorted(unused.unread):
        warnings.warn(
            f"{plugin.name} left out {len(unread)} tensors of the model's checkpoint, such as {unread[0]!r}; "
            "qplug.save keeps them",
            stacklevel=2,
        )
    names = [each.name for each in folder.iterdir()]
    if names and CARD not in names:
        (folder / CARD).write_text(card.text, encoding="utf-8")
    return names


def coded_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, LayerLabel]]:
    """Yield the compressed layers, but for those that a backend gave back as torch's own float ones."""
    return (each for each in compressed_layers(model) if type(each[1]) not in (nn.Linear, nn.Conv2d))


def codes_of(name: str, layer: nn.Module, label: LayerLabel, format: ExportFormat | None) -> Codes:
    offer = getattr(layer, "export_codes", None)
    codes: Codes | Skip = offer() if offer else Skip("offers no codes and scales")
    if isinstance(codes, Skip):
        raise FormatError(f"the {label.backend} layer {name!r} {codes.reason}")
    traits = {
        "convolution": codes.is_by_tap and "is a convolution",
        "sparsity": codes.is_sparse and "is 2:4 sparse",
        "rotation": codes.input_rotation is not None and "has rotated inputs",
    }
    for trait, reason in traits.items():
        if reason and not (format and trait in format.also_holds):
            raise FormatError(f"the {label.backend} layer {name!r} {reason}")
    return codes


def companions_of(workload: Workload) -> dict[str, Any]:
    """Add the workload's call to its companions, for the formats that trace a model."""
    example = as_batch(workload.model, workload.args, workload.kwargs)
    return {EXAMPLE: example or None, **workload.companions}


def describe_format(plugin: Plugin, model: nn.Module, companions: Mapping[str, Any]) -> ExportFormat | None:
    example, companions = companions.get(EXAMPLE), _for_hooks(model, companions)
    with true_ties(model):
        described: ExportFormat | None = plugin.hook.qplug_describe_format(
            model=model, companions=companions, example=example
        )
    if described is None or sentence_files.ROLE not in companions:
        return described
    own, companion = described.float_bytes, companions[sentence_files.ROLE]
    return replace(described, float_bytes=lambda: own() + sentence_files.exported_bytes(companion))


def settle_variant(plugin: Plugin, variant: str, model: nn.Module, companions: Mapping[str, Any]) -> str:
    """The variant with the options that the format needs."""
    resolved = resolve_variant(variant)
    backend = resolved.variant.backend
    core = {name: spell_value(value) for name, value in vars(resolved.core).items() if value is not None}
    companions = _for_hooks(model, companions)
    with true_ties(model):
        needed = plugin.hook.qplug_plan_format(
            model=model, companions=companions, backend=backend, options=resolved.options, core_options=core
        )
    present = spell_options(resolved.core) | spell_options(resolved.options)
    changes = {name: value for name, value in (needed or {}).items() if present.get(name) != value}
    options = {**resolved.variant.options, **changes}
    return ":".join([backend, *map("=".join, options.items())]) if changes else variant


def _for_hooks(model: nn.Module, companions: Mapping[str, Any]) -> dict[str, Any]:
    """Give the companions as a format's hooks get them. The example is an argument of its own there."""
    given = {role: value for role, value in companions.items() if value is not None and role != EXAMPLE}
    unused = given.pop(UNUSED) if UNUSED in given else {**unused_tensors(model), **added_tensors(model)}
    return given | {UNUSED: unused} if unused else given


class _Watched(Mapping[str, torch.Tensor]):
    """Tells which tensors a format passed over, as one would that has never heard of them."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self.unread = tensors, set(tensors)

    def __getitem__(self, name: str) -> torch.Tensor:
        self.unread.discard(name)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class _LayerCodes(Mapping[str, Codes]):
    """Unpacked on demand, since all of a large model's codes would double its memory."""

    def __init__(self, model: nn.Module, format: ExportFormat | None) -> None:
        self._format = format
        self._layers = {name: (layer, label) for name, layer, label in coded_layers(model)}

    def __getitem__(self, name: str) -> Codes:
        codes = codes_of(name, *self._layers[name], self._format)
        tensors: dict[str, Any] = {
            key: each.cpu() for key, each in vars(codes).items() if isinstance(each, torch.Tensor)
        }
        return replace(codes, **tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


def _advice(plugin: Plugin, model: nn.Module, companions: Mapping[str, Any]) -> str:
    """The variant to make instead, going by the first backend of a layer that is no table."""
    if has_read_layers(model):
        held = described.variants if (described := describe_format(plugin, model, companions)) else ()
        example = "int4" if not held or "int4" in held else held[0]
        return (
            f"round the codes anew to a variant that it holds, as by --backend {example}, "
            "or decode them as float"
        )
    sites = sorted(find_layers(model).values(), key=lambda site: site.is_table)
    backend = next(label.backend for site in sites if (label := label_of(site.module)))
    try:
        variant = settle_variant(plugin, backend + ":embeddings=true" * sites[-1].is_table, model, companions)
    except UsageError as error:
        return str(error)
    return f"quantize the whole float model as {variant}"
