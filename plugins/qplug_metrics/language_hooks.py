"""Measures `perplexity`, `kl` and `top1_agreement` of a causal language model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


# `trylast` lets another plugin's metric of a common name, such as `kl`, take the place of this one's.
@qplug.hookimpl(trylast=True)
def qplug_measure(
    subject: nn.Module, workload: qplug.Workload, baseline: nn.Module
) -> list[qplug.Metric] | None:
    if workload.task != "causal-lm" or not workload.evaluation:
        return None
    from qplug_metrics.likelihood import likelihood_metrics

    context_share = float(workload.details.get("context_share", 0))
    return likelihood_metrics(subject, baseline, workload.evaluation, context_share, workload.scratch)
