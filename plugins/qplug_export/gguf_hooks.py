"""The export format `gguf`."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qplug

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_describe_format(model: nn.Module, companions: Mapping[str, Any]) -> qplug.ExportFormat:
    _require_package()
    from qplug_export.gguf.rules import describe

    return describe(model, companions)


@qplug.hookimpl
def qplug_plan_format(
    model: nn.Module,
    companions: Mapping[str, Any],
    backend: str,
    options: Any,
    core_options: Mapping[str, str],
) -> Mapping[str, str]:
    _require_package()
    from qplug_export.gguf.contents import descriptions_of
    from qplug_export.gguf.rules import RULES

    descriptions_of(model, companions)
    return RULES.plan(model, backend, options, core_options)


@qplug.hookimpl
def qplug_check_format(model: nn.Module, layers: Mapping[str, qplug.Codes]) -> Mapping[str, str]:
    from qplug_export.advice import globs_for
    from qplug_export.gguf.rules import misfits

    return globs_for(misfits(model, layers), model)


@qplug.hookimpl
def qplug_write_format(
    model: nn.Module,
    layers: Mapping[str, qplug.Codes],
    companions: Mapping[str, Any],
    destination: Path,
    card: qplug.ModelCard,
) -> None:
    _require_package()
    from qplug_export.gguf.file import write

    write(model, layers, companions, destination, card)


def _require_package() -> None:
    if importlib.util.find_spec("gguf") is None:
        raise qplug.UsageError("gguf needs the package of that name: pip install 'qplug-quant[gguf]'")
