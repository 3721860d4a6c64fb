"""The metric `agreement`: how often the compressed model picks the class that the baseline picks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_measure(subject: nn.Module, workload: qplug.Workload, reference: Any) -> qplug.Metric | None:
    import torch

    if not isinstance(reference, torch.Tensor) or reference.ndim != 2:
        return None
    output = subject(*workload.args, **workload.kwargs)
    agrees = output.argmax(1).cpu() == reference.argmax(1).cpu()
    return qplug.Metric("agreement", 100 * agrees.float().mean().item(), "%")
