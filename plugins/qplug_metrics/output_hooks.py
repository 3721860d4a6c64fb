"""`rel_error`, `psnr_db` and `nonfinite` of the model's output against the baseline's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_measure(
    subject: nn.Module, workload: qplug.Workload, reference: Any, baseline: nn.Module
) -> list[qplug.Metric]:
    if subject is baseline:
        return [metric for metric in qplug.output_metrics(reference, reference) if metric.name == "nonfinite"]
    # Language models and pipelines have measures of their own for their evaluation data.
    if workload.task in ("causal-lm", "diffusion") or not workload.evaluation:
        return qplug.output_metrics(subject(*workload.args, **workload.kwargs), reference)
    outputs, references = (
        [qplug.run_batch(model, batch) for batch in workload.evaluation] for model in (subject, baseline)
    )
    return qplug.output_metrics(outputs, references)
