"""Reads the boxes that a detector finds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import qplug


def is_detector(model: Any, processor: Any) -> bool:
    """One that looks for what a text names is not counted, since it has no classes of its own."""
    has_own_classes = type(model).__name__.endswith("ForObjectDetection") and not hasattr(
        processor, "tokenizer"
    )
    return has_own_classes and hasattr(processor, "post_process_object_detection")


def box_examples(config: Any, processor: Any, names: Sequence[str]) -> qplug.Examples:
    return qplug.Examples("boxes", names, functools.partial(_boxes, processor), class_names=config.id2label)


def _boxes(processor: Any, model: nn.Module, batch: Any) -> list[Tensor]:
    output = qplug.run_batch(model, batch)
    raw = SimpleNamespace(**{name: output[name].float().cpu() for name in ("logits", "pred_boxes")})
    # Scaling an image changes no overlap of two boxes, so they stay in the pixels that the model saw.
    sizes = [tuple(pixels.shape[-2:]) for pixels in batch["pixel_values"]]
    return [
        torch.column_stack([found["boxes"], found["scores"], found["labels"]])
        for found in processor.post_process_object_detection(raw, threshold=0, target_sizes=sizes)
    ]
