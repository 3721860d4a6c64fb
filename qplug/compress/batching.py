"""Divides layers into the batches that are compressed side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from qplug.compress.walk import weight_shape
from qplug.layers.experts import Experts, stack_of

# Each expert's weight or Hessian, whichever is larger, exists about this many times in FP32 at the peak.
_COPIES, _COPIES_WITH_DRIFT = 10, 16
# A CPU gains only while the experts are so small that Python takes the time.
_MAX_CPU_BYTES = 2**24
_MAX_GPU_SHARE = 1 / 6
_MAX_EXPERTS = 256
# The tokens that calibration takes at a time make even a narrow expert this wide.
_MIN_WIDTH = 256


def batches_by_part(
    model: nn.Module, names: Iterable[str], device: torch.device | None, with_drift: bool = False
) -> Iterator[list[list[str]]]:
    """Yield the parts of some layers, which are named in the model's order. A part is a list of batches.

    A part of a module of experts has as many of them as the memory allows, and one batch for each of their
    projections. Any other layer is a part by itself. `device` is where the work is done, if not in place.
    """
    for holder, layers in itertools.groupby(names, stack_of):
        if not isinstance(model.get_submodule(holder), Experts):
            yield from ([[name]] for name in layers)
            continue
        experts = [list(own) for _, own in itertools.groupby(layers, expert_of)]
        parts = math.ceil(len(experts) / _experts_at_once(model, experts[0], device, with_drift))
        size = math.ceil(len(experts) / parts)
        for start in range(0, len(experts), size):
            by_projection: dict[str, list[str]] = {}
            for name in itertools.chain.from_iterable(experts[start : start + size]):
                by_projection.setdefault(name.rpartition(".")[2], []).append(name)
            yield list(by_projection.values())


def expert_of(layer: str) -> int:
    """Give the index of the expert that has the layer of this name."""
    return int(layer.split(".")[-2])


def _experts_at_once(
    model: nn.Module, names: list[str], device: torch.device | None, with_drift: bool
) -> int:
    layers: list[Any] = [model.get_submodule(name) for name in names]
    values = max(max(shape) * max(shape[1], _MIN_WIDTH) for shape in map(weight_shape, layers))
    room = _room(device or layers[0].weight.device)
    copies = _COPIES_WITH_DRIFT if with_drift else _COPIES
    return max(1, min(room // (copies * torch.float32.itemsize * values), _MAX_EXPERTS))


def _room(device: torch.device) -> int:
    if device.type != "cuda":
        return _MAX_CPU_BYTES
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # The size of a batch can change how products round, so what is free decides only when it is scarce.
    return min(int(_MAX_GPU_SHARE * total), free + cached)
