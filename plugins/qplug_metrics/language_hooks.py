"""`perplexity`, `kl`, `top1_agreement` and `decode_tokens_per_s` of a causal language model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_measure(
    subject: nn.Module, workload: qplug.Workload, baseline: nn.Module
) -> list[qplug.Metric] | None:
    if workload.task != "causal-lm":
        return None
    from qplug_metrics.decoding import decoding_speed
    from qplug_metrics.likelihood import likelihood_metrics, tokens_of

    metrics = likelihood_metrics(subject, baseline, workload.evaluation) if workload.evaluation else []
    # A model of the user's own need not have the key-value cache of transformers.
    if hasattr(subject, "generate") and hasattr(subject, "config"):
        metrics.append(decoding_speed(subject, tokens_of(workload.args or workload.kwargs)))
    return metrics
