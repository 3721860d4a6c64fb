"""`disk_bytes` and `load_s`, found by saving a model and loading it again."""

from __future__ import annotations

import copy
import shutil
import time
import traceback
from pathlib import Path

import torch
from torch import nn

from qplug.checkpoint.folder import saved_bytes
from qplug.checkpoint.save_and_load import load, save
from qplug.errors import one_line
from qplug.inputs.components import Components
from qplug.layers.label import compressed_layers
from qplug.measure.clocks import synchronize
from qplug.records import Metric
from qplug.run.row import Row


def measure_reload(
    row: Row, subject: nn.Module, baseline: nn.Module, device: torch.device, scratch: Path
) -> None:
    """Add both figures to the row, or the reason for their absence."""
    folder = scratch / "reloaded"
    # A library can build each of a pipeline's components, but not their holder.
    has_parts = isinstance(baseline, Components)
    parts = zip(subject.children(), baseline.children(), strict=True) if has_parts else [(subject, baseline)]
    try:
        folders = {folder / str(index): pair for index, pair in enumerate(parts)}
        for each, (part, _) in folders.items():
            save(part, each)
        row.add(Metric("disk_bytes", sum(map(saved_bytes, folders)), "B"))
        skeletons = {each: _skeleton(original) for each, (_, original) in folders.items()}
        start = time.perf_counter()
        for each, skeleton in skeletons.items():
            load(each, skeleton, device=device)
        synchronize(device)
        row.add(Metric("load_s", time.perf_counter() - start, "s"))
    except Exception as error:
        traceback.print_exc()
        lacking = [name for name in ("disk_bytes", "load_s") if name not in row.metrics]
        row.absent.update(dict.fromkeys(lacking, one_line(error)))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _skeleton(baseline: nn.Module) -> nn.Module | None:
    """A copy with no weights. A baseline that is itself compressed has no float form to copy."""
    if any(compressed_layers(baseline)):
        return None
    hollow = {
        id(weight): nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        for weight in baseline.parameters()
    }
    return copy.deepcopy(baseline, hollow)
