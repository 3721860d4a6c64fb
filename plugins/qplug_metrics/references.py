"""Gets the baseline's outputs with few moves of its weights, and keeps them for the run's other workers."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import qplug

Batch = TypeVar("Batch")

# The logits of all batches may not fit anywhere, so a turn ends once the host holds this many bytes of them.
_MAX_TURN_BYTES = 2**32


def baseline_outputs(
    subject: nn.Module,
    baseline: nn.Module,
    run: Callable[[nn.Module, Batch], Tensor],
    batches: Iterable[Batch],
) -> Iterator[Tensor]:
    """Yield `run(baseline, batch)` for each batch, on the device that made it. The subject may run too."""
    waiting = deque(batches)
    while waiting:
        with qplug.baseline_in_place(subject, baseline) as has_moved:
            outputs = deque([run(baseline, waiting.popleft())])
            device = outputs[0].device
            while has_moved and waiting and sum(each.nbytes for each in outputs) < _MAX_TURN_BYTES:
                outputs.append(run(baseline, waiting.popleft()).cpu())
        while outputs:
            yield outputs.popleft().to(device)


def read_kept(file: Path) -> Any:
    """Give what `keep` wrote, or `None`."""
    with contextlib.suppress(OSError, pickle.UnpicklingError):
        return torch.load(file, weights_only=True)
    return None


def keep(outputs: object, file: Path) -> None:
    """A full disk costs only the time of running the baseline again."""
    partial = file.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError, RuntimeError):
        torch.save(outputs, partial)
        partial.replace(file)
