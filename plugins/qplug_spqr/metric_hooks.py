"""Adds the share of outliers to the row of a model that has SpQR layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_measure(subject: nn.Module) -> qplug.Metric | None:
    from qplug_spqr.layer import SpqrLinear

    layers = [module.packed for module in subject.modules() if isinstance(module, SpqrLinear)]
    if not layers:
        return None
    weights = sum(packed.out_features * packed.in_features for packed in layers)
    return qplug.Metric(
        "outlier_percent", 100 * sum(packed.outlier_count() for packed in layers) / weights, "%"
    )
