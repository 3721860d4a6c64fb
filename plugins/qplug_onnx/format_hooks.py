"""The export format `onnx`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qplug
from qplug_onnx.packages import missing

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_describe_format(
    model: nn.Module, companions: Mapping[str, Any], example: Any
) -> qplug.ExportFormat:
    if reason := missing("onnx", "onnxruntime", "onnxscript"):
        raise qplug.UsageError(f"onnx needs {reason}")
    from qplug_onnx.description import describe
    from qplug_onnx.examples import example_for

    example_for(model, companions, example)
    return describe(model, companions)


@qplug.hookimpl
def qplug_plan_format(backend: str, options: Any) -> Mapping[str, str]:
    from qplug_onnx.rules import needed_options

    return needed_options(backend, options)


@qplug.hookimpl
def qplug_check_format(model: nn.Module, layers: Mapping[str, qplug.Codes]) -> Mapping[str, str]:
    from qplug_onnx.rules import misfits

    return misfits(model, layers)


@qplug.hookimpl
def qplug_write_format(
    model: nn.Module,
    layers: Mapping[str, qplug.Codes],
    companions: Mapping[str, Any],
    destination: Path,
    example: Any,
) -> None:
    from qplug_onnx.examples import example_for
    from qplug_onnx.writing import write

    write(model, layers, companions, example_for(model, companions, example), destination)
