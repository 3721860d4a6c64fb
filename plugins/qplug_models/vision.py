"""The workload of a transformers model that looks at images."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import qplug
from qplug_models.detection import box_examples, is_detector
from qplug_models.features import model_call
from qplug_models.flags import NoInputsError
from qplug_models.labels import FolderLabels, is_classifier
from qplug_models.pixels import as_pixels, colour_fields

_CAPTIONS = ["a photograph of a dog", "a drawing of a harbour at night"]
_COLOUR_FIELDS = 4


def vision_workload(model: Any, processor: Any, settings: qplug.Settings) -> qplug.Workload:
    if processor is None and (settings.data or settings.calibration):
        raise qplug.UsageError(
            "this model has no image processor to read images with; save one in its folder"
        )
    if hasattr(model.config, "text_config") and not hasattr(processor, "tokenizer"):
        raise NoInputsError(
            "this model reads text beside images, and has no processor; save one in its folder"
        )
    batch = settings.batch or 1
    call = functools.partial(_call, model, processor, settings)
    labels = FolderLabels(model, settings.data)
    read = functools.partial(qplug.read_images, settings, spread=bool(labels))
    pictures = read()
    held_out = [picture.image for picture in pictures]
    images = [picture.image for picture in read(calibration=True)]

    def calibration() -> qplug.Calibration:
        shown = images or colour_fields(settings.calibration_samples or _COLOUR_FIELDS, settings.seed + 1)
        source = f"images of {settings.calibration}" if images else "random colour fields"
        return qplug.Calibration(
            [call([each]) for each in shown], f"{len(shown)} {source}", random=not images
        )

    timed = held_out or colour_fields(batch, settings.seed)
    details: dict[str, str | int] = {"batch": batch, "inputs": settings.data or "random colour fields"}
    evaluation = [call([image]) for image in held_out]
    names = [picture.path.relative_to(Path(settings.data or "")).as_posix() for picture in pictures]
    examples = None
    if pictures and is_classifier(model):
        examples = qplug.class_examples(model.config, names, labels.of([each.path for each in pictures]))
    elif pictures and is_detector(model, processor):
        examples = box_examples(model.config, processor, names)
    elif (
        pictures
        and model.can_generate()
        and model.config.is_encoder_decoder
        and hasattr(processor, "tokenizer")
    ):
        captions = [picture.caption() or None for picture in pictures]
        answer = functools.partial(qplug.generate_texts, processor.tokenizer)
        examples = qplug.Examples("text", names, answer, captions if any(captions) else ())
    return qplug.Workload(
        model,
        kwargs=call([timed[index % len(timed)] for index in range(batch)]),
        task="detector" if is_detector(model, processor) else "vision",
        evaluation=evaluation,
        calibration=calibration,
        details=details | ({"samples": len(held_out)} if held_out else {}),
        warnings=labels.warnings(),
        examples=examples,
    )


def _call(
    model: Any, processor: Any, settings: qplug.Settings, images: Sequence[Image.Image]
) -> dict[str, Any]:
    if processor is None:
        features = {"pixel_values": _plain_pixels(model.config, images)}
    elif "input_ids" in inspect.signature(model.forward).parameters and hasattr(processor, "tokenizer"):
        features = processor(images=list(images), text=_CAPTIONS, padding=True, return_tensors="pt")
    else:
        features = processor(images=list(images), return_tensors="pt")
    return model_call(model, features, settings)


def _plain_pixels(config: Any, images: Sequence[Image.Image]) -> torch.Tensor:
    """For a model that came without a processor."""
    size = getattr(config, "image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    return as_pixels([image.resize((width, height)) for image in images], getattr(config, "num_channels", 3))
