"""`disk_bytes` and `load_s`, found by saving a model and loading it again."""

from __future__ import annotations

import copy
import shutil
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from qplug.checkpoint.folder import saved_bytes
from qplug.checkpoint.save_and_load import load, save
from qplug.errors import QplugError, one_line
from qplug.inputs.components import Components
from qplug.layers.label import compressed_layers
from qplug.measure.clocks import synchronize
from qplug.measure.memory import stored_bytes
from qplug.records import Metric
from qplug.run.placement import room_for_a_copy
from qplug.run.row import Row


def measure_reload(
    row: Row, subject: nn.Module, baseline: nn.Module, device: torch.device, scratch: Path
) -> None:
    """Add both figures to the row, or the reason for their absence."""
    folder = scratch / "reloaded"
    # A library can build each of a pipeline's components, but not their holder.
    has_parts = isinstance(baseline, Components)
    parts = zip(subject.children(), baseline.children(), strict=True) if has_parts else [(subject, baseline)]
    folders = {folder / str(index): pair for index, pair in enumerate(parts)}
    # This is outermost, so that a failed load's traceback has let go of the device when the subject returns.
    with room_for_a_copy(subject, device):
        try:
            _require_disk_space(subject, scratch)
            for each, (part, _) in folders.items():
                save(part, each)
            row.add(Metric("disk_bytes", sum(map(saved_bytes, folders)), "B"))
            originals = {each: original for each, (_, original) in folders.items()}
            row.add(Metric("load_s", _time_loading(originals, device), "s"))
        except Exception as error:
            traceback.print_exc()
            lacking = [name for name in ("disk_bytes", "load_s") if name not in row.metrics]
            row.absent.update(dict.fromkeys(lacking, one_line(error)))
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _require_disk_space(model: nn.Module, scratch: Path) -> None:
    """Finding out by writing would take minutes, and leave other programs no room meanwhile."""
    scratch.mkdir(parents=True, exist_ok=True)
    needed, free = stored_bytes(model), shutil.disk_usage(scratch).free
    if needed > free:
        raise QplugError(f"saving it takes {needed / 1e9:.1f} GB, and {scratch} has {free / 1e9:.1f} GB free")


def _time_loading(originals: Mapping[Path, nn.Module], device: torch.device) -> float:
    """Load each folder into a skeleton of its original, and keep nothing."""
    skeletons = {folder: _skeleton(original) for folder, original in originals.items()}
    start = time.perf_counter()
    for folder, skeleton in skeletons.items():
        load(folder, skeleton, device=device)
    synchronize(device)
    return time.perf_counter() - start


def _skeleton(baseline: nn.Module) -> nn.Module | None:
    """A copy with no weights. A baseline that is itself compressed has no float form to copy."""
    if any(compressed_layers(baseline)):
        return None
    hollow = {
        id(weight): nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        for weight in baseline.parameters()
    }
    return copy.deepcopy(baseline, hollow)
