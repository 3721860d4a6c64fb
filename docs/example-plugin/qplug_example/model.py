"""The model `example-mlp`, a small classifier with random weights."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    import torch


@qplug.hookimpl
def qplug_prepare_model(ref: str) -> None:
    if ref == "example-mlp":
        # Workers run this side by side, so slow imports overlap before any timing starts.
        importlib.import_module("torch")


@qplug.hookimpl
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload | None:
    if ref != "example-mlp":
        return None
    import torch
    from torch import nn

    # Each worker builds the model anew, and all must get the same weights and inputs.
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 10))
    input = torch.randn(settings.batch or 64, 256)
    return qplug.Workload(model.to(device, dtype).eval(), (input.to(device, dtype),), random_weights=True)
