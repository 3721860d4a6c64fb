"""Compares the raw outputs of a workload that has no `Examples`, by the measures that suit what comes out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

import qplug
from qplug_metrics.embeddings import cosine_metrics
from qplug_metrics.intervals import accuracies
from qplug_metrics.predictions import agreement_metrics, real_positions, right_answers

# These have measures of their own for their evaluation data.
_MEASURED_ELSEWHERE = ("causal-lm", "diffusion")
# qplug makes up the timed call's inputs under the other tasks, and wherever the details name them.
# Predictions about those mean nothing.
_USERS_OWN_INPUTS = ("classifier", "other")
# Agreement on fewer predictions of a timed call would overrule the output's error, and says less.
_MIN_PREDICTIONS = 8


def baseline_metrics(baseline: nn.Module, workload: qplug.Workload, reference: Any) -> list[qplug.Metric]:
    metrics = [metric for metric in qplug.output_metrics(reference, reference) if metric.name == "nonfinite"]
    if len(workload.labels):
        outputs = [qplug.run_batch(baseline, batch) for batch in workload.evaluation]
        metrics += accuracies(right_answers(_scores(outputs, workload), workload.labels), None)
    return metrics


def variant_metrics(
    subject: nn.Module, baseline: nn.Module, workload: qplug.Workload, reference: Any
) -> list[qplug.Metric]:
    if workload.task in _MEASURED_ELSEWHERE:
        return qplug.output_metrics(subject(*workload.args, **workload.kwargs), reference)
    if batches := workload.evaluation:
        outputs = [qplug.run_batch(subject, batch) for batch in batches]
        with qplug.baseline_in_place(subject, baseline):
            references = [qplug.run_batch(baseline, batch) for batch in batches]
    else:
        batches, references = [workload.kwargs], [reference]
        outputs = [subject(*workload.args, **workload.kwargs)]
    metrics = qplug.output_metrics(*(list(map(_unpadded, batches, side)) for side in (outputs, references)))
    ours, theirs = _scores(outputs, workload), _scores(references, workload)
    if not theirs:
        return metrics + cosine_metrics(batches, outputs, references, workload.task)
    are_users_own = workload.task in _USERS_OWN_INPUTS and "inputs" not in workload.details
    has_enough = are_users_own and theirs[0][..., 0].numel() >= _MIN_PREDICTIONS
    if workload.evaluation or has_enough:
        writes = getattr(baseline, "can_generate", lambda: False)()
        metrics += agreement_metrics(batches, ours, theirs, "tokens" if writes else "classes")
    if len(workload.labels):
        metrics += accuracies(right_answers(ours, workload.labels), right_answers(theirs, workload.labels))
    return metrics


def _unpadded(batch: Any, output: Any) -> Any:
    if not (isinstance(output, Mapping) and isinstance(batch, Mapping) and "attention_mask" in batch):
        return output
    return {
        name: each[real_positions(batch, each)] if isinstance(each, Tensor) and each.ndim == 3 else each
        for name, each in output.items()
    }


def _scores(outputs: Sequence[Any], workload: qplug.Workload) -> list[Tensor]:
    return [scores for output in outputs if (scores := qplug.class_scores(output, workload.task)) is not None]
