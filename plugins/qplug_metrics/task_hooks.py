"""`accuracy` and `accuracy_change` of a language model on the `--tasks`, by lm-eval."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_check_settings(workload: qplug.Workload, settings: qplug.Settings) -> None:
    if not settings.tasks:
        return
    if workload.task != "causal-lm" or "tokenizer" not in workload.companions:
        raise qplug.UsageError("--tasks needs a causal language model with its tokenizer; leave it out")
    if importlib.util.find_spec("lm_eval") is None:
        raise qplug.UsageError("--tasks needs lm-eval: pip install 'qplug-quant[tasks]'")
    from qplug_metrics.tasks import check_tasks

    check_tasks(settings)


@qplug.hookimpl
def qplug_measure(
    subject: nn.Module, workload: qplug.Workload, baseline: nn.Module, settings: qplug.Settings
) -> list[qplug.Metric] | None:
    if not settings.tasks:
        return None
    from qplug_metrics.tasks import task_metrics

    return task_metrics(subject, baseline, workload.companions["tokenizer"], settings)
