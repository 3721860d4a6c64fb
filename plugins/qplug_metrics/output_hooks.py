"""Measures the error of any model's output, and what its task makes of it."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

import qplug

if TYPE_CHECKING:
    from torch import nn

    from qplug_metrics.findings import Finding

# The library that scores each kind of answer.
_LIBRARIES = {"text": "sacrebleu", "transcript": "jiwer", "boxes": "pycocotools"}


@qplug.hookimpl
def qplug_check_settings(workload: qplug.Workload) -> None:
    if examples := workload.examples:
        module = "sklearn" if examples.relevant else _LIBRARIES.get(examples.kind)
        if module and importlib.util.find_spec(module) is None:
            raise qplug.UsageError(f"scoring this --data needs {module}: pip install 'qplug-quant[metrics]'")


# `trylast` lets another plugin's metric of a common name, such as `kl`, take the place of this one's.
@qplug.hookimpl(trylast=True)
def qplug_measure(
    subject: nn.Module, workload: qplug.Workload, reference: Any, baseline: nn.Module
) -> list[Finding]:
    from qplug_metrics.examples import example_findings
    from qplug_metrics.outputs import baseline_metrics, variant_metrics

    if workload.examples:
        return example_findings(subject, baseline, workload, reference)
    if subject is baseline:
        return [*baseline_metrics(baseline, workload, reference)]
    return [*variant_metrics(subject, baseline, workload, reference)]
