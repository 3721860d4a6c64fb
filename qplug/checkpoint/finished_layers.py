"""Writes each block as it is compressed, which frees its memory and lets an interrupted run go on.

The files are written without waiting for the disk. One that a crash has damaged fails its checksums, and its
layers are made again.
"""

from __future__ import annotations

import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint.layer_records import Rebuilder, Record, bias_memory, can_rebuild, record_of
from qplug.checkpoint.state import is_plain
from qplug.checkpoint.work_folder import PART, parts_in
from qplug.compress.calibration.blocks import find_blocks
from qplug.compress.disk_store import load_mapped
from qplug.compress.heap import return_freed_memory
from qplug.compress.journal import Outcome
from qplug.compress.memory import keep_buffers
from qplug.compress.replace import PlannedVariant
from qplug.compress.walk import Site
from qplug.errors import CheckpointError
from qplug.inputs.batches import model_device
from qplug.measure.fingerprint import data_checksum
from qplug.measure.metrics import size
from qplug.measure.room import free_disk
from qplug.records import Skip

# A block with more than this is written in several parts.
PART_BYTES = 2**27
# A checksum copies what it is given.
_SUMMED_AT_ONCE = 2**22


class FinishedLayers:
    """A `Journal` in a locked folder. `settings` is all else that the layers depend on, as plain data.

    notes: say that it went on from an earlier run, or why not.
    """

    def __init__(self, folder: Path, settings: object) -> None:
        self._folder, self._settings = folder, settings
        self.finished: dict[str, Record] = {}
        self.notes: list[str] = []
        self._unwritten: dict[str, Outcome] = {}
        self._unwritten_bytes = 0
        self._unmapped: list[tuple[nn.Module, Mapping[str, Tensor]]] = []
        self._rebuild = Rebuilder()

    def open(self, model: nn.Module, work: Mapping[str, PlannedVariant], batches: Sequence[Any]) -> None:
        self.notes, self._unmapped = [], []
        layers = {name: model.get_submodule(name) for name in work}
        blocks = {name: block.name for block in find_blocks(model, layers) for name in block.layers}
        # The layers of a block that need no statistics are compressed long before its others.
        self._stages = {name: (blocks.get(name, name), bool(work[name].plan.statistics)) for name in work}
        self._left = Counter(self._stages.values())
        self._biases = {name: bias_memory(layer) for name, layer in layers.items()}
        self._subject = {
            "weights": data_checksum([repr(getattr(model, "config", None)), list(_weights(model))]),
            "calibration data": data_checksum(list(batches)),
            "options or software": data_checksum(
                [self._settings, [(name, *_terms(work[name])) for name in work]]
            ),
        }
        self.finished = {name: record for name, record in self._read().items() if can_rebuild(work[name])}
        if self.finished:
            self.notes.append(f"resumed an earlier run, after {len(self.finished)} of {len(work)} layers")

    def restore(self, site: Site) -> Outcome:
        record = self.finished[site.name]
        # Later layers may draw from it.
        torch.set_rng_state(record["generator"].clone())
        return Outcome(self._rebuild(record, site), record.get("lack"))

    def add(self, outcomes: Mapping[str, Outcome]) -> None:
        for name, outcome in outcomes.items():
            self._left[self._stages[name]] -= 1
            if name not in self.finished:
                self._unwritten[name] = outcome
            if isinstance(module := outcome.result, Skip):
                continue
            keep_buffers(module)
            if name in self.finished:
                self._unmapped.append((module, self.finished[name]["tensors"]))
            else:
                self._unwritten_bytes += sum(each.nbytes for each in module.state_dict().values())
        ends_stage = not all(self._left[self._stages[name]] for name in outcomes)
        if ends_stage or self._unwritten_bytes > PART_BYTES:
            self._write()
            self._unmapped = [each for each in self._unmapped if not _point_at(*each)]
            return_freed_memory()

    def _write(self) -> None:
        outcomes, self._unwritten, self._unwritten_bytes = self._unwritten, {}, 0
        generator = torch.get_rng_state()
        records = {
            name: {"generator": generator, "lack": outcome.lack, **record}
            for name, outcome in outcomes.items()
            if (record := record_of(outcome.result, self._biases[name]))
        }
        if not records:
            return
        number = max((int(each.stem) for each in parts_in(self._folder)), default=0) + 1
        path = self._folder / f"{number:06}{PART}"
        unfinished = path.with_suffix(".unfinished")
        try:
            torch.save({"subject": self._subject, "layers": records}, unfinished)
            unfinished.rename(path)
        except (OSError, RuntimeError) as error:
            free = size(free_disk(self._folder))
            unfinished.unlink(missing_ok=True)
            raise CheckpointError(f"cannot write {path}, on a disk with {free} free; make room") from error
        for name, record in load_mapped(path)["layers"].items():
            if isinstance(module := outcomes[name].result, nn.Module):
                self._unmapped.append((module, record["tensors"]))

    def _read(self) -> dict[str, Record]:
        records: dict[str, Record] = {}
        changed: dict[str, None] = {}
        for path in parts_in(self._folder):
            try:
                part = load_mapped(path)
                differing = [name for name, value in self._subject.items() if part["subject"][name] != value]
                changed |= dict.fromkeys(differing)
                if not differing and _is_intact(path):
                    records |= part["layers"]
                    continue
            # A damaged file fails in many ways, and costs only time.
            except Exception:
                pass
            path.unlink()
        if changed:
            self.notes.append(f"started afresh, since an earlier run had other {' and '.join(changed)}")
        return records


def _terms(planned: PlannedVariant) -> tuple[object, ...]:
    plugin = planned.resolved.plugin
    return plugin.name, plugin.version, planned.options, planned.plan.statistics


def _weights(model: nn.Module) -> Iterator[object]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        yield name
        if is_plain(tensor) and tensor.numel() > _SUMMED_AT_ONCE:
            yield from tensor.detach().split(max(1, _SUMMED_AT_ONCE // tensor[0].numel()))
        elif not nn.parameter.is_lazy(tensor):
            yield tensor


def _is_intact(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.testzip() is None


def _point_at(module: nn.Module, mapped: Mapping[str, Tensor]) -> bool:
    """Give a layer the mapped copies of its tensors. This must wait while it is on another device."""
    if model_device(module).type != "cpu":
        return False
    for key, tensor in module.state_dict(keep_vars=True).items():
        if key in mapped and is_plain(tensor):
            tensor.data = mapped[key]
    for layer in module.modules():
        getattr(layer, "reset_runner", lambda: None)()
    return True
