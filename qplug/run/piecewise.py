"""Takes a command through a model a block at a time, with all other weights in files."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from qplug.checkpoint.finished_layers import FinishedLayers
from qplug.checkpoint.work_folder import claimed, parts_in
from qplug.compress.calibration.placement import block_by_block
from qplug.compress.disk_store import DiskStore
from qplug.compress.heap import allocate_apart
from qplug.compress.memory import is_in_memory, is_mapped, keep_buffers
from qplug.compress.source_files import default_variables, loading_into, mapping_files
from qplug.export_format import ExportFormat
from qplug.layers.label import compressed_layers
from qplug.measure.environment import describe_software
from qplug.measure.memory import stored_bytes
from qplug.measure.metrics import size
from qplug.measure.room import free_memory
from qplug.records import Calibration, Workload
from qplug.run.jobs import Facts, ModelSpec
from qplug.run.needs import check_needs
from qplug.run.tasks import build
from qplug.run.workloads import choose_device, context_of
from qplug.variants.recipe import Recipe
from qplug.workers.events import Send, Stage

# A model is put on the GPU whole if its files take up to this share of what is free there.
_MAX_GPU_SHARE = 0.9
# Fewer bytes of weights are no burden in memory.
_SMALL_BYTES = 2**28
# A commit to an editable checkout, or a move to another machine, should not undo a long run.
_INCIDENTAL = ("git_sha", "python", "platform")
# torch's CPU library keeps the code of 1,024 shapes of product, half a megabyte each, and every expert's
# number of tokens makes a new shape.
_SMALL_CACHES = dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "64")
# A search holds a model this many times over: as it is, in FP32, and while a copy is compressed.
_SEARCH_COPIES = 4


@contextlib.contextmanager
def working_in(folder: Path, model: ModelSpec, offload: bool = False) -> Iterator[Piecewise]:
    """The folder goes when the job ends well. Otherwise its finished layers stay, for the next attempt."""
    with claimed(folder), mapping_files(), default_variables(_SMALL_CACHES):
        yield Piecewise(folder, model, offload)
        for part in parts_in(folder):
            part.unlink()


def loading(piecewise: Piecewise | None) -> contextlib.AbstractContextManager[None]:
    """Has a model that is built meanwhile lie in files, if there is a place for those."""
    return loading_into(piecewise.store) if piecewise else contextlib.nullcontext()


class Piecewise:
    """offload: whether the model stays on the host while its blocks visit the device."""

    def __init__(self, folder: Path, model: ModelSpec, offload: bool) -> None:
        self._folder, self._device, self.offload = folder, choose_device(model.device), offload
        self.store = DiskStore(folder)
        self.journal = FinishedLayers(folder, _settings(model, self._device))
        self._notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        return [*self._notes, *self.journal.notes]

    @property
    def lent_to(self) -> torch.device | None:
        return self._device if self.offload else None

    def build(self, model: ModelSpec, send: Send, metrics: Sequence[str] = ()) -> tuple[Workload, Facts]:
        """A model that fits on the GPU goes there whole, where it makes its own calibration data quickly."""
        if self._device.type != "cpu" and not self.offload:
            if built := self._on_device(model, send, metrics):
                return built
            gc.collect()
            torch.cuda.empty_cache()
            self.offload = True
            self._notes.append(f"the model is too large for {self._device}, so its blocks went there in turn")
        with loading_into(self.store):
            workload, facts = build(model, send, offload=self.offload, metrics=metrics)
        # These are small, and a backend may change a bias in place.
        for vector in (each for each in workload.model.parameters() if is_mapped(each) and each.ndim < 2):
            vector.data = vector.detach().clone()
        for _, layer, _ in compressed_layers(workload.model):
            if any(map(is_mapped, layer.buffers())):
                keep_buffers(layer)
        if (held := _bytes_in_memory(workload.model)) > _SMALL_BYTES:
            self._notes.append(
                f"{size(held)} of the weights were held in memory, for want of disk or because their loader "
                "makes them all at once"
            )
        return replace(workload, calibration=_frugally(workload, send)), facts

    def is_too_large_to_copy(self, model: nn.Module) -> bool:
        on_cpu = self._device.type == "cpu"
        return _SEARCH_COPIES * stored_bytes(model) > free_memory() if on_cpu else self.offload

    def check(
        self,
        workload: Workload,
        variant: Recipe | str | None,
        format: ExportFormat | None,
        *,
        calibrated: bool,
    ) -> None:
        finished = sum(path.stat().st_size for path in parts_in(self._folder))
        context = context_of(workload, self._device, calibrated)
        check_needs(
            workload.model, variant, context, format, self._folder, finished + self.store.bytes_on_disk
        )

    def _on_device(
        self, model: ModelSpec, send: Send, metrics: Sequence[str]
    ) -> tuple[Workload, Facts] | None:
        room = _MAX_GPU_SHARE * free_memory(self._device)

        def refuse_large(total: int) -> None:
            if total > room:
                raise torch.OutOfMemoryError

        try:
            # The weights only pass through the host, so the disk is for those that it cannot hold.
            with mapping_files(refuse_large), loading_into(DiskStore(self._folder, free_memory() // 2)):
                workload, facts = build(model, send, metrics=metrics)
            # Another tool's codes, and a model that is made by code, are in no file that is mapped here.
            refuse_large(stored_bytes(workload.model))
            return workload, facts
        except Exception as error:
            if any(isinstance(each, torch.OutOfMemoryError) for each in _causes(error)):
                return None
            raise


def prepare_to_write(model: nn.Module) -> None:
    """A writer unpacks each layer in turn, and keeps a little of each."""
    if stored_bytes(model) > _SMALL_BYTES:
        allocate_apart()


def sharing_files(model: nn.Module) -> nn.Module:
    """Copy a model, but for the values of its mapped parameters."""
    mapped = (each for each in model.parameters() if is_mapped(each))
    return copy.deepcopy(
        model, {id(each): nn.Parameter(each.detach(), each.requires_grad) for each in mapped}
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _settings(model: ModelSpec, device: torch.device) -> object:
    """What decides the layers beside the weights, the data and the variant."""
    software = {name: version for name, version in describe_software().items() if name not in _INCIDENTAL}
    code = Path((model.ref or "").rpartition(":")[0])
    own_code = code.read_bytes() if code.suffix == ".py" and code.is_file() else None
    return software, device.type, model.settings.seed, own_code


def _bytes_in_memory(model: nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()) if is_in_memory(each))


def _frugally(workload: Workload, send: Send) -> Callable[[], Calibration] | None:
    """A model that makes its own data runs whole, and its compressed layers would each keep a runner."""
    if (make := workload.calibration) is None or stored_bytes(workload.model) < free_memory() / 2:
        return make

    def calibration() -> Calibration:
        send(Stage("making calibration data, which for a model of this size is slow without --calibration"))
        with block_by_block(workload.model):
            return make()

    return calibration
