"""The error of any model's output, and the measures of classifiers and encoders, from the same pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import qplug

if TYPE_CHECKING:
    from torch import nn


# `trylast` lets another plugin's metric of a common name, such as `kl`, take the place of this one's.
@qplug.hookimpl(trylast=True)
def qplug_measure(
    subject: nn.Module, workload: qplug.Workload, reference: Any, baseline: nn.Module
) -> list[qplug.Metric]:
    from qplug_metrics.outputs import baseline_metrics, variant_metrics

    if subject is baseline:
        return baseline_metrics(baseline, workload, reference)
    return variant_metrics(subject, baseline, workload, reference)
