"""The export format `comfyui`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_describe_format(model: nn.Module, companions: Mapping[str, Any]) -> qplug.ExportFormat:
    from qplug_export.comfyui.rules import describe

    return describe(model, companions)


@qplug.hookimpl
def qplug_plan_format(
    model: nn.Module, backend: str, options: Any, core_options: Mapping[str, str]
) -> Mapping[str, str]:
    from qplug_export.comfyui.rules import RULES

    return RULES.plan(model, backend, options, core_options)


@qplug.hookimpl
def qplug_check_format(model: nn.Module, layers: Mapping[str, qplug.Codes]) -> Mapping[str, str]:
    from qplug_export.advice import globs_for
    from qplug_export.comfyui.layout import misfits

    return globs_for(misfits(model, layers), model)


@qplug.hookimpl
def qplug_write_format(
    model: nn.Module,
    layers: Mapping[str, qplug.Codes],
    companions: Mapping[str, Any],
    destination: Path,
    card: qplug.ModelCard,
) -> None:
    from qplug_export.comfyui.file import write

    write(model, layers, companions, destination, card)
