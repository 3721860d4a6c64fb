"""Scores the answers of a classifier, a reranker or a regressor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import qplug
from qplug_metrics import intervals
from qplug_metrics.findings import Finding, most_changed
from qplug_metrics.predictions import Agreement
from qplug_metrics.similarity import spearman


def score_classes(
    examples: qplug.Examples, ours: Sequence[Tensor], theirs: Sequence[Tensor] | None
) -> list[Finding]:
    def are_right(answers: Sequence[Tensor]) -> Tensor:
        pairs = zip(answers, examples.targets, strict=True)
        return torch.stack([scores.argmax() == target for scores, target in pairs if target is not None])

    found: list[Finding] = []
    if examples.targets:
        found += intervals.accuracies(are_right(ours), None if theirs is None else are_right(theirs))
    if theirs is None:
        return found
    scores, references = torch.stack([*ours]), torch.stack([*theirs])
    agreement = Agreement()
    agreement.add(scores, references)

    def name(index: int | None) -> str | None:
        return None if index is None else examples.class_names.get(index, str(index))

    def describe(row: int) -> tuple[str, str, str, str | None]:
        best = (each[row].softmax(-1).max(-1) for each in (references, scores))
        before, after = (f"{name(int(index))} ({chance:.0%})" for chance, index in best)
        return examples.inputs[row], before, after, name(examples.targets[row] if examples.targets else None)

    # A changed class comes before any move of the probabilities, which is at most 2.
    moves = (scores.softmax(-1) - references.softmax(-1)).abs().sum(-1)
    changes = moves + 2 * (scores.argmax(-1) != references.argmax(-1))
    return [*found, *agreement.metrics(None, "classes"), *most_changed(changes.tolist(), describe)]


def score_numbers(
    examples: qplug.Examples, ours: Sequence[Tensor], theirs: Sequence[Tensor] | None
) -> list[Finding]:
    after, before = np.array(ours), None if theirs is None else np.array(theirs)
    known = [row for row, target in enumerate(examples.targets) if target is not None]
    targets = np.array([examples.targets[row] for row in known])
    found = spearman(targets, after[known], None if before is None else before[known]) if known else []
    if before is None:
        return found

    def describe(row: int) -> tuple[str, str, str, str | None]:
        expected = f"{examples.targets[row]:g}" if row in known else None
        return examples.inputs[row], f"{before[row]:.3f}", f"{after[row]:.3f}", expected

    return [*found, *most_changed(abs(after - before).tolist(), describe)]
