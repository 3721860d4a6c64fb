"""Has both models answer a workload's `Examples`, and scores the answers as their kind asks."""

from __future__ import annotations

import pkgutil
import zlib
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import qplug
from qplug_metrics.findings import Finding
from qplug_metrics.predictions import agreement_on_texts
from qplug_metrics.references import keep, read_kept

# Each takes the examples, the subject's answers, and the baseline's unless the subject is the baseline.
# They are imported on use, since most need a library of their own.
_SCORERS = {
    "class": "qplug_metrics.classes:score_classes",
    "score": "qplug_metrics.classes:score_numbers",
    "embedding": "qplug_metrics.similarity:score_embeddings",
    "text": "qplug_metrics.texts:score_texts",
    "transcript": "qplug_metrics.texts:score_transcripts",
    "boxes": "qplug_metrics.boxes:score_boxes",
}
# These answers are tensors of one shape, whose error can be measured.
_VECTORS = ("class", "score", "embedding")

_known: WeakKeyDictionary[nn.Module, tuple[qplug.Examples, list[Any]]] = WeakKeyDictionary()


def example_findings(
    subject: nn.Module, baseline: nn.Module, workload: qplug.Workload, reference: Any
) -> list[Finding]:
    examples = workload.examples
    assert examples is not None
    score = pkgutil.resolve_name(_SCORERS[examples.kind])
    theirs = _baseline_answers(subject, baseline, workload, examples)
    if subject is baseline:
        own = qplug.output_metrics(*[theirs if examples.kind in _VECTORS else reference] * 2)
        return [*(each for each in own if each.name == "nonfinite"), *score(examples, _finite(theirs), None)]
    ours = _answers(subject, workload, examples)
    if examples.kind in _VECTORS:
        errors = qplug.output_metrics(torch.stack(ours), torch.stack(theirs))
    else:
        errors = qplug.output_metrics(subject(*workload.args, **workload.kwargs), reference)
    if workload.task == "encoder-decoder" and "tokenizer" in workload.companions:
        errors += agreement_on_texts(subject, baseline, workload, theirs)
    return [*errors, *score(examples, _finite(ours), _finite(theirs))]


def _answers(model: nn.Module, workload: qplug.Workload, examples: qplug.Examples) -> list[Any]:
    return [answer for batch in workload.evaluation for answer in examples.answer(model, batch)]


def _finite(answers: list[Any]) -> list[Any]:
    """The libraries refuse NaN, which `nonfinite` has counted already."""
    return [each.nan_to_num(0, 1e4, -1e4) if isinstance(each, Tensor) else each for each in answers]


def _baseline_answers(
    subject: nn.Module, baseline: nn.Module, workload: qplug.Workload, examples: qplug.Examples
) -> list[Any]:
    """The baseline answers in its own row, for this process and for the run's other workers."""
    # The details tell the shapes of one run apart. Another runtime's rows meet the baseline on the CPU.
    shape = zlib.crc32(repr(sorted(workload.details.items())).encode())
    name = f"answers-{shape}-{qplug.model_device(subject).type}.pt"
    file, answers = Path(workload.scratch, name) if workload.scratch else None, None
    if subject is not baseline:
        answered, known = _known.get(baseline, (None, None))
        answers = known if answered is examples else read_kept(file) if file else None
    if answers is None:
        with qplug.baseline_in_place(subject, baseline):
            answers = _answers(baseline, workload, examples)
        if file:
            keep(answers, file)
    _known[baseline] = examples, answers
    return answers
