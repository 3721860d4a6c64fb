"""`trajectory_rel_error`, `trajectory_psnr_db` and `image_psnr_db` of a diffusers pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_measure(
    subject: nn.Module, workload: qplug.Workload, baseline: nn.Module, variant: str, settings: qplug.Settings
) -> list[qplug.Metric] | None:
    if "pipeline" not in workload.companions or subject is baseline:
        return None
    from qplug_metrics.diffusion import diffusion_metrics

    return diffusion_metrics(workload.companions["pipeline"], subject, baseline, variant, settings)
