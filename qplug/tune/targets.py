"""What a search writes: a checkpoint or an export. Each knows its widths, its bytes and its fused layers."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from qplug.checkpoint.exporting import settle_variant
from qplug.checkpoint.model_card import describe_calibration
from qplug.checkpoint.save_and_load import write_checkpoint
from qplug.checkpoint.tensor_files import FILE_BYTES
from qplug.compress.calibration.observer import Sighting, layer_input
from qplug.compress.holders import opened
from qplug.compress.walk import Site, find_layers, names_of, weight_shape
from qplug.errors import FormatError, UsageError
from qplug.inputs.batches import map_tensors
from qplug.layers.experts import Experts, stack_of
from qplug.layers.label import compressed_layers, label_of, set_label
from qplug.records import Settings, Workload
from qplug.registry import BACKENDS, load_plugin
from qplug.run.quantizing import export_workload, planner_for
from qplug.tune.delivery import folder_bytes, waiting_room
from qplug.tune.stand_ins import sharing_copy
from qplug.variants.recipe import Recipe

# The variants for a checkpoint, by rising size. Those that others beat on any layer are left out.
WIDTHS = (
    *("int2", "q2_k", "int3", "q3_k", "int3:group=32", "int4:group=row", "int4", "iq4_xs", "iq4_nl", "q4_k"),
    *("int5:group=row", "int5", "int5:group=32", "q5_k", "int6", "q6_k", "int8-weights"),
)
# The shapes and offsets of whole tensors have more digits in a file's header than those of their stand-ins.
_DIGITS_A_TENSOR = 16
# This is for a tensor's line in the index of several files, beside its name.
_INDEX_LINE = 64


@dataclass(frozen=True)
class Packed:
    """A compressed layer to be: its bytes in the target, and a stand-in that has few of its rows."""

    bytes: int
    stand_in: nn.Module


class Target(Protocol):
    @property
    def counts_tables(self) -> bool:
        """Whether `qplug quantize` compresses tables for it unasked, so that they count in its mean bits."""

    def widths(self) -> list[str]:
        """List the variants to search if the user names none."""

    def settle(self, variant: str, *, is_typed: bool) -> str:
        """Give the variant with the options that the target needs, and a user's also with its defaults."""

    def layer_bytes(self, variant: str, saved: Mapping[str, int]) -> Mapping[str, int]:
        """Give the bytes of those layers that the target holds. `saved` has their bytes in a checkpoint."""

    def float_bytes(self, site: Site) -> int: ...

    def fused(self, model: nn.Module, sites: Mapping[str, Site]) -> Iterator[Collection[str]]:
        """Yield groups of layers that must share a variant. `model` is the workload's, opened."""

    def total_bytes(self, layers: Mapping[str, Packed]) -> int:
        """Give the most bytes of all files, if these layers are compressed."""

    def check(self, recipe: Recipe) -> None:
        """Raise now what writing the model of this recipe would raise."""

    def write(self, model: nn.Module, folder: Path, calibration: str | None) -> list[str]:
        """Write a model to a new folder, and give the warnings. `calibration` is the source of that data."""


class CheckpointTarget:
    counts_tables = False

    def __init__(self, workload: Workload, out: Path) -> None:
        self._workload, self._out = workload, out

    def widths(self) -> list[str]:
        return list(WIDTHS)

    def settle(self, variant: str, *, is_typed: bool) -> str:
        return variant

    def layer_bytes(self, variant: str, saved: Mapping[str, int]) -> Mapping[str, int]:
        return saved

    def float_bytes(self, site: Site) -> int:
        return saved_bytes(site.module)

    def fused(self, model: nn.Module, sites: Mapping[str, Site]) -> Iterator[Collection[str]]:
        """One runner holds a block's experts, and fusions join sibling layers that read one tensor."""
        groups: dict[str, list[str]] = {}
        firsts: dict[str, list[tuple[Sighting, str]]] = {}

        def note(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            tensor, siblings = layer_input(args, kwargs), firsts.setdefault(name.rpartition(".")[0], [])
            first = next((other for sighting, other in siblings if sighting.matches(tensor)), name)
            siblings.append((Sighting(tensor), first))
            groups.setdefault(first, []).append(name)

        with contextlib.ExitStack() as hooks, torch.no_grad():
            for name, site in sites.items():
                if isinstance(model.get_submodule(stack_of(name)), Experts):
                    groups.setdefault(stack_of(name), []).append(name)
                elif len(weight_shape(site.module)) == 2:
                    hook = functools.partial(note, name)
                    hooks.enter_context(site.module.register_forward_pre_hook(hook, with_kwargs=True))
            args, kwargs = map_tensors(torch.clone, (self._workload.args, dict(self._workload.kwargs)))
            model(*args, **kwargs)
        return iter(groups.values())

    def total_bytes(self, layers: Mapping[str, Packed]) -> int:
        """A save with the stand-ins shows all that is not the layers' own rows."""
        draft = sharing_copy(self._workload.model)
        with opened(draft, tables=True):
            sites = find_layers(draft)
            for name, packed in layers.items():
                sites[name].put(_labelled_as_whole(packed.stand_in, sites[name]))
        with waiting_room(self._out, "draft") as folder:
            self.write(draft, folder, None)
            total = folder_bytes(folder)
        total += sum(packed.bytes - saved_bytes(packed.stand_in) for packed in layers.values())
        names = [*draft.state_dict(), *(f"{name}.weight" for name in layers)]
        index = sum(len(name) + _INDEX_LINE for name in names) if total > FILE_BYTES else 0
        return total + index + _DIGITS_A_TENSOR * len(names) * bool(layers)

    def check(self, recipe: Recipe) -> None:
        """A checkpoint holds any mix."""

    def write(self, model: nn.Module, folder: Path, calibration: str | None) -> list[str]:
        write_checkpoint(model, folder, _companions(self._workload, model), keep_results=True)
        return []


class ExportTarget:
    def __init__(self, format: str, workload: Workload, settings: Settings, device: torch.device) -> None:
        if any(compressed_layers(workload.model)):
            raise UsageError("tune --export counts from float layers; give the uncompressed model as --model")
        self._workload, self._settings = workload, settings
        self._planner = planner_for(workload, format, device, calibrated=True)

    @property
    def counts_tables(self) -> bool:
        return any("embeddings" in options for options in self._planner.format.defaults.values())

    def widths(self) -> list[str]:
        return self._planner.variants()

    def settle(self, variant: str, *, is_typed: bool) -> str:
        if is_typed:
            planned, _ = self._planner.plan(variant)
            # The layers that the format makes exceptions of take another candidate.
            return planned.layers["*"] if isinstance(planned, Recipe) else planned
        return settle_variant(self._planner.plugin, variant, self._workload.model, self._workload.companions)

    def layer_bytes(self, variant: str, saved: Mapping[str, int]) -> Mapping[str, int]:
        try:
            return self._planner.layer_bytes(variant) if saved else {}
        except FormatError:
            # A variant that the user typed was refused when it was settled.
            return {}

    def float_bytes(self, site: Site) -> int:
        return self._planner.float_layer_bytes[site.name]

    def fused(self, model: nn.Module, sites: Mapping[str, Site]) -> Iterator[Collection[str]]:
        names = names_of(sites)
        return (names.matching("+".join(globs)) for globs in self._planner.format.fused)

    def total_bytes(self, layers: Mapping[str, Packed]) -> int:
        return self._planner.export_bytes({name: packed.bytes for name, packed in layers.items()})

    def check(self, recipe: Recipe) -> None:
        if recipe.variants:
            self._planner.plan(recipe)

    def write(self, model: nn.Module, folder: Path, calibration: str | None) -> list[str]:
        described = describe_calibration(calibration, self._settings)
        return export_workload(
            replace(self._workload, model=model), folder, self._planner.plugin.name, described
        )


def saved_bytes(layer: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in layer.state_dict().values())


def _labelled_as_whole(stand_in: nn.Module, site: Site) -> nn.Module:
    """A save describes each shape of layer. A backend with no loader is checked against its label, though."""
    layer, label = copy.deepcopy(stand_in), label_of(stand_in)
    assert label is not None
    if load_plugin(BACKENDS, label.backend).implements("qplug_load_layer"):
        set_label(layer, replace(label, shape=weight_shape(site.module)))
    return layer


def _companions(workload: Workload, model: nn.Module) -> dict[str, Any]:
    """The workload's companions, with `model` in the baseline's place in the pipeline."""
    companions = dict(workload.companions)
    if "pipeline" in companions:
        pipeline = companions["pipeline"] = copy.copy(companions["pipeline"])
        for role, component in pipeline.components.items():
            if component is workload.model:
                setattr(pipeline, role, model)
    return companions
