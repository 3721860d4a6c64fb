"""Find out which compression to ship for a model on this machine. Plugins use only the names here."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from qplug.errors import CheckpointError, PluginError, QplugError, UsageError
from qplug.hookspecs import hookimpl
from qplug.records import (
    Backend,
    Calibration,
    Context,
    Export,
    ExportPlan,
    Metric,
    Plan,
    Requirement,
    Settings,
    Skip,
    Statistics,
    Workload,
)
from qplug.results import Report, Result

if TYPE_CHECKING:
    from qplug.compress.checkpoint import load, save
    from qplug.compress.hessian import inverse_hessian_factor
    from qplug.compress.layer import QuantizedLinear
    from qplug.compress.quantize import Summary, quantize
    from qplug.measure.outputs import output_metrics
    from qplug.run.compare import compare

# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "QuantizedLinear": "qplug.compress.layer",
    "Summary": "qplug.compress.quantize",
    "compare": "qplug.run.compare",
    "inverse_hessian_factor": "qplug.compress.hessian",
    "load": "qplug.compress.checkpoint",
    "output_metrics": "qplug.measure.outputs",
    "quantize": "qplug.compress.quantize",
    "save": "qplug.compress.checkpoint",
}

__all__ = [
    "Backend",
    "Calibration",
    "CheckpointError",
    "Context",
    "Export",
    "ExportPlan",
    "Metric",
    "Plan",
    "PluginError",
    "QplugError",
    "QuantizedLinear",
    "Report",
    "Requirement",
    "Result",
    "Settings",
    "Skip",
    "Statistics",
    "Summary",
    "UsageError",
    "Workload",
    "compare",
    "hookimpl",
    "inverse_hessian_factor",
    "load",
    "output_metrics",
    "quantize",
    "save",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qplug' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
