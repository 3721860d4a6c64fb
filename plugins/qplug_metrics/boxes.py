"""Scores a detector by COCO's mean average precision, with the baseline's confident boxes as the labels."""

from __future__ import annotations

import contextlib
import io
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

import qplug
from qplug_metrics import intervals
from qplug_metrics.findings import Finding, most_changed

# The threshold of transformers' own pipeline.
_CONFIDENT = 0.5
_CONFIDENCE = 4


def score_boxes(
    examples: qplug.Examples, ours: Sequence[Tensor], theirs: Sequence[Tensor] | None
) -> list[Finding]:
    if theirs is None:
        return []
    labels = [_confident(boxes) for boxes in theirs]
    if not any(map(len, labels)):
        return [qplug.Skip("the baseline finds no object in the data, so there are no boxes to compare with")]
    precision = _mean_average_precision(ours, labels)

    def spelled(boxes: Tensor) -> str:
        counts = Counter(examples.class_names.get(int(index), str(index)) for index in boxes[:, -1])
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"

    alone = [precision(np.array([image])) for image in range(len(ours))]

    def describe(image: int) -> tuple[str, str, str, None]:
        result = f"{spelled(_confident(ours[image]))} (mAP {alone[image]:.2f})"
        return examples.inputs[image], spelled(labels[image]), result, None

    metric = intervals.jackknife("box_map_to_baseline", len(ours), precision, (0, 1))
    return [metric, *most_changed([round(1 - each, 2) for each in alone], describe)]


def _confident(boxes: Tensor) -> Tensor:
    return boxes[boxes[:, _CONFIDENCE] > _CONFIDENT]


def _mean_average_precision(found: Sequence[Tensor], labels: Sequence[Tensor]) -> intervals.Statistic:
    """Boxes are matched once. Any of the images can then be scored together."""
    classes = sorted({int(index) for boxes in labels for index in boxes[:, -1]})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_collection(labels, classes), _collection(found, classes), "bbox")
        settings = evaluation.params
        # Boxes of all sizes, and a hundred of each class in an image, as for COCO's main figure.
        settings.areaRng, settings.areaRngLbl = settings.areaRng[:1], settings.areaRngLbl[:1]
        settings.maxDets = settings.maxDets[-1:]
        evaluation.evaluate()
    matches = evaluation.evalImgs

    def precision(kept: np.ndarray) -> float:
        evaluation.evalImgs = [each if each and each["image_id"] in kept else None for each in matches]
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        # A class that has no label in these images is marked by -1.
        values = evaluation.eval["precision"]
        return round(float(values[values >= 0].mean()), 9) if (values >= 0).any() else 1.0

    return precision


def _collection(images: Sequence[Tensor], classes: Sequence[int]) -> COCO:
    boxes = [(image, *box) for image, each in enumerate(images) for box in each.tolist()]
    collection = COCO()
    collection.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": index} for index in classes],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": int(index),
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                "score": confidence,
                "iscrowd": 0,
            }
            # The library takes an id of 0 for no match.
            for number, (image, left, top, right, bottom, confidence, index) in enumerate(boxes, 1)
        ],
    }
    collection.createIndex()
    return collection
