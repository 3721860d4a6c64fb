"""How far one model's output lies from another's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qplug.errors import QplugError
from qplug.records import Metric, Task

EQUAL_PSNR_DB = 100.0
# Sums are taken in FP64, a piece at a time, so that an output of gigabytes needs no copy of its own size.
_PIECE = 1 << 22


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses. Caches and the like are left out."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def class_scores(output: Any, task: Task) -> Tensor | None:
    """The [rows, classes] or [rows, positions, classes] in an output, or `None` if it is no classifier's."""
    scores = None
    if isinstance(output, Mapping) and "logits" in output:
        scores = output["logits"]
    elif task == "classifier":
        scores = next((tensor for tensor in tensors_in(output) if tensor.ndim > 1), None)
    elif task == "vision" and isinstance(output, Tensor) and output.ndim == 2:
        scores = output
    # A single score, as from a reranker, predicts no class.
    return scores if isinstance(scores, Tensor) and scores.ndim in (2, 3) and scores.shape[-1] > 1 else None


def output_metrics(output: Any, reference: Any) -> list[Metric]:
    """`rel_error`, `psnr_db` and `nonfinite` of a nested output against a reference of the same shapes.

    Floating-point tensors are compared, or the others if there are none. A value that is non-finite in the
    same way in both is left out of the error, and an infinite one, such as a masked logit, is not counted.
    Where the output has a non-finite value of its own, only `nonfinite` comes back.
    """
    pairs = _pairs(output, reference)
    if not pairs:
        return []
    squared_error = squared_reference = peak = 0.0
    nonfinite = compared = 0
    comparable = True
    for ours, theirs in _pieces(pairs):
        if not (ours.isfinite().all() and theirs.isfinite().all()):
            finite = ours.isfinite() & theirs.isfinite()
            nonfinite += int((~ours.isfinite() & (ours != theirs)).sum())
            comparable &= bool((finite | (ours == theirs) | (ours.isnan() & theirs.isnan())).all())
            ours, theirs = ours[finite], theirs[finite]
        if ours.numel():
            compared += ours.numel()
            squared_error += float((ours - theirs).square().sum())
            squared_reference += float(theirs.square().sum())
            peak = max(peak, float(torch.maximum(ours.abs(), theirs.abs()).max()))
    metrics = [Metric("nonfinite", nonfinite)]
    if not (comparable and compared):
        return metrics
    if squared_error == 0:
        return [Metric("rel_error", 0.0), Metric("psnr_db", EQUAL_PSNR_DB, "dB"), *metrics]
    psnr = 20 * math.log10(max(peak, 1.0) / math.sqrt(squared_error / compared))
    # The cap keeps a nearly equal output from ranking above an equal one.
    metrics.insert(0, Metric("psnr_db", min(psnr, EQUAL_PSNR_DB), "dB"))
    if squared_reference:
        metrics.insert(0, Metric("rel_error", math.sqrt(squared_error / squared_reference)))
    return metrics


def _shared(reference: Any, output: Any) -> Any:
    """Leave out the named outputs that the subject lacks, as a file that someone else exported may."""
    if isinstance(reference, list) and isinstance(output, list) and len(reference) == len(output):
        return list(map(_shared, reference, output))
    if (
        isinstance(reference, Mapping)
        and isinstance(output, Mapping)
        and output
        and {*output} <= {*reference}
    ):
        return [reference[name] for name in output]
    return reference


def _pairs(output: Any, reference: Any) -> list[tuple[Tensor, Tensor]]:
    ours, theirs = list(tensors_in(output)), list(tensors_in(_shared(reference, output)))
    shapes = [[list(tensor.shape) for tensor in side] for side in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise QplugError(f"the output has the shapes {shapes[0]}, but the baseline's has {shapes[1]}")
    pairs = list(zip(ours, theirs, strict=True))
    return [pair for pair in pairs if pair[1].is_floating_point() or pair[1].is_complex()] or pairs


def _pieces(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching FP64 vectors."""
    for output, reference in pairs:
        # Apple's GPUs have no FP64.
        device = "cpu" if output.is_mps else output.device
        for ours, theirs in zip(_flat(output).split(_PIECE), _flat(reference).split(_PIECE), strict=True):
            yield ours.to(device).double(), theirs.to(device).double()


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def kl_divergence(ours: Tensor, original: Tensor) -> Tensor:
    """Give KL(original || ours) in nats as [...], from two tensors of log-probabilities [..., classes]."""
    # A class that the original rules out adds nothing, where the formula would give NaN.
    return torch.where(original.isneginf(), 0, original.exp() * (original - ours)).sum(-1)
