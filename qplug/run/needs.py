"""Refuses a compression for which the disk or the memory is too small, before it starts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from qplug.compress.calibration.blocks import find_blocks
from qplug.compress.filters import LayerFilter
from qplug.compress.holders import opened
from qplug.compress.memory import memory_of
from qplug.compress.planning import plan_work, takes_embeddings
from qplug.compress.replace import PlannedVariant
from qplug.compress.summary import Summary
from qplug.compress.walk import find_layers, weight_shape
from qplug.errors import UsageError
from qplug.inputs.batches import model_device
from qplug.layers.label import label_of
from qplug.measure.memory import stored_bytes
from qplug.measure.metrics import size
from qplug.measure.room import free_disk, free_memory
from qplug.records import Context
from qplug.run.draft import DRAFT_ROWS, draft_of
from qplug.variants.recipe import Recipe

# With this many times the model's bytes free, counting is not worth its time.
_AMPLE = 8
# Rounding holds at least so many FP32 copies of a layer's weight, and of its Hessian.
_WEIGHT_COPIES, _HESSIAN_COPIES = 2, 3


def check_needs(
    model: nn.Module, variant: Recipe | str, context: Context, folder: Path, reusable_bytes: int
) -> None:
    """Raise `UsageError` with the amounts. These are the least that will do, so nothing that fits is refused.

    folder: where the finished layers go, on the disk of the result.
    reusable_bytes: what that disk holds of finished layers, and of float ones that will be freed.
    """
    ample = _AMPLE * stored_bytes(model)
    if (memory := free_memory(context.device)) < ample:
        _check_memory(model, variant, context, memory)
    if (disk := free_disk(folder)) < ample:
        layers, rest = _result_bytes(model, variant, context)
        if (needed := 2 * layers + rest - reusable_bytes) > disk:
            raise UsageError(
                f"this needs {size(needed)} of disk, for a result of {size(layers + rest)} and a copy of its "
                f"layers meanwhile, but {folder.parent} has {size(disk)} free; make room, or choose "
                "another --out"
            )


def _check_memory(model: nn.Module, variant: Recipe | str, context: Context, free: int) -> None:
    with opened(model, tables=takes_embeddings(variant)):
        sites = find_layers(model)
        work = plan_work(LayerFilter(model, sites), variant, context, Summary())
        needs = _memory_needs(model, work, is_lent=model_device(model) != context.device)
    if needs and needs[name := max(needs, key=needs.__getitem__)] > free:
        holds_model = context.device.type != "cpu" and model_device(model) == context.device
        raise UsageError(
            f"the layer {name!r} needs at least {size(needs[name])} of memory on {context.device}, but "
            f"{size(free)} is free; {'add --offload' if holds_model else 'make room'}, or leave it out with "
            f"exclude={name}"
        )


def _memory_needs(model: nn.Module, work: Mapping[str, PlannedVariant], is_lent: bool) -> dict[str, int]:
    layers = {name: model.get_submodule(name) for name in work}
    needs = {}
    for name, layer in layers.items():
        outputs, *inputs = weight_shape(layer)
        hessian = _HESSIAN_COPIES * math.prod(inputs) * ("hessian" in work[name].plan.statistics)
        needs[name] = torch.float32.itemsize * math.prod(inputs) * (_WEIGHT_COPIES * outputs + hessian)
    for block in find_blocks(model, layers) if is_lent else ():
        whole = sum(each.nbytes for each in model.get_submodule(block.name).state_dict().values())
        needs |= {name: needs[name] + whole for name in block.layers if work[name].plan.statistics}
    return needs


def _result_bytes(model: nn.Module, variant: Recipe | str, context: Context) -> tuple[int, int]:
    """Give the bytes of the layers that will be compressed, and of all else."""
    draft = draft_of(model, variant, context)
    given = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    layers, rest = 0, {}
    for module in draft.modules():
        label = label_of(module)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if label is None or id(tensor) in given:
                rest[memory_of(tensor)] = tensor.nbytes
            else:
                # A vector is mostly for the inputs, and does not grow with the rows.
                is_cut = len(label.shape) == 2 and tensor.ndim > 1
                layers += tensor.nbytes * (max(1, label.shape[0] // DRAFT_ROWS) if is_cut else 1)
    return layers, sum(rest.values())
