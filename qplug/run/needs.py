"""Refuses a compression for which the disk or the memory is too small, before it starts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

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
from qplug.export_format import ExportFormat
from qplug.inputs.batches import model_device
from qplug.layers.experts import kind_of_experts
from qplug.layers.label import label_of
from qplug.measure.memory import stored_bytes
from qplug.measure.metrics import size
from qplug.measure.room import free_disk, free_memory, require_memory
from qplug.records import Context
from qplug.run.draft import DRAFT_ROWS, draft_of
from qplug.variants.recipe import Recipe

# With this many times the model's bytes free, counting is not worth its time.
_AMPLE = 8
# Rounding holds at least so many FP32 copies of a layer's weight, and of its Hessian.
_WEIGHT_COPIES, _HESSIAN_COPIES = 2, 3
# Training holds each weight, its gradient and Adam's two moments.
_TRAINING_COPIES = 4
_UNTRAINED = "make room, or leave out recover="


class _Sizes(NamedTuple):
    """The bytes of the layers to compress, of stacked experts that stay float, and of all else."""

    layers: int
    experts: int
    rest: int


def check_needs(
    model: nn.Module,
    variant: Recipe | str | None,
    context: Context,
    format: ExportFormat | None,
    folder: Path,
    reusable_bytes: int,
) -> None:
    """Raise `UsageError` with the amounts. These are the least that will do, so nothing that fits is refused.

    variant: `None` for a model that is written as it is.
    format: that of an export, if it describes itself.
    folder: where the finished layers go, on the disk of the result.
    reusable_bytes: what that disk holds of finished layers, and of float ones that will be freed.
    """
    ample, disk = _AMPLE * stored_bytes(model), free_disk(folder)
    if min(disk, free_memory(), free_memory(context.device)) >= ample:
        return
    trains = variant is not None and _check_work(model, variant, context)
    sizes = _result_bytes(model, variant, context, format)
    if format and sum(sizes) <= format.max_held_bytes:
        require_memory(sum(sizes), "this format's writer, which holds the whole export,")
    if trains and model_device(model).type == "cpu":
        require_memory(sizes.layers, "recover=, which holds all compressed layers,", _UNTRAINED)
    copied = format.copied_on_disk if format else ()
    copies = sizes.layers * ((not trains) + ("codes" in copied)) + sizes.experts * ("experts" in copied)
    if (needed := sum(sizes) + copies - (reusable_bytes if sizes.layers and not trains else 0)) > disk:
        meanwhile = f" and {size(copies)} of copies meanwhile" if copies else ""
        raise UsageError(
            f"this needs {size(needed)} of disk, for a result of {size(sum(sizes))}{meanwhile}, but "
            f"{folder.parent} has {size(disk)} free; make room, or choose another --out"
        )


def _check_work(model: nn.Module, variant: Recipe | str, context: Context) -> bool:
    """Check the memory of the device that compresses, and say whether the variant trains too."""
    with opened(model, tables=takes_embeddings(variant)):
        work = plan_work(LayerFilter(model, find_layers(model)), variant, context, Summary())
        needs = _memory_needs(model, work, is_lent=model_device(model) != context.device)
        trained = _trained_weights(model, work)
    if needs:
        name = max(needs, key=needs.__getitem__)
        holds_model = context.device.type != "cpu" and model_device(model) == context.device
        advice = f"{'add --offload' if holds_model else 'make room'}, or leave it out with exclude={name}"
        require_memory(needs[name], f"the layer {name!r}", advice, context.device)
    if trained:
        name = max(trained, key=trained.__getitem__)
        needed = _TRAINING_COPIES * torch.float32.itemsize * trained[name]
        require_memory(needed, f"training the block {name!r}", _UNTRAINED, context.device)
    return bool(trained)


def _trained_weights(model: nn.Module, work: Mapping[str, PlannedVariant]) -> dict[str, int]:
    """Count the weights that `recover=` trains in each block."""
    layers = {name: model.get_submodule(name) for name in work if work[name].resolved.core.recover}
    return {
        block.name: sum(math.prod(weight_shape(layers[name])) for name in block.layers)
        for block in find_blocks(model, layers)
        if block.layers
    }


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


def _result_bytes(
    model: nn.Module, variant: Recipe | str | None, context: Context, format: ExportFormat | None = None
) -> _Sizes:
    draft = model if variant is None else draft_of(model, variant, context)
    given = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    layers, experts, rest = 0, dict[object, int](), dict[object, int]()
    for module in draft.modules():
        label = label_of(module)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if label is None:
                (experts if kind_of_experts(module) else rest)[memory_of(tensor)] = _float_bytes(
                    tensor, format
                )
            elif id(tensor) in given:
                rest[memory_of(tensor)] = tensor.nbytes
            else:
                # A vector is mostly for the inputs, and does not grow with the rows.
                is_cut = len(label.shape) == 2 and tensor.ndim > 1
                layers += tensor.nbytes * (max(1, label.shape[0] // DRAFT_ROWS) if is_cut else 1)
    return _Sizes(layers, sum(experts.values()), sum(rest.values()))


def _float_bytes(tensor: torch.Tensor, format: ExportFormat | None) -> int:
    """An export may store floats in another dtype."""
    if format is None or tensor.ndim < 2 or not tensor.is_floating_point():
        return tensor.nbytes
    return format.layer_bytes(torch.empty_like(tensor, device="meta").flatten(0, -2))
