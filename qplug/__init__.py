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
    from qplug.compress.checkpoint import is_saved, load, load_companions, save
    from qplug.compress.hessian import inverse_hessian_factor
    from qplug.compress.layer import QuantizedConv2d, QuantizedLinear
    from qplug.compress.quantize import Summary, quantize
    from qplug.compress.runner_cache import Runner
    from qplug.compress.summary import QuantizeError
    from qplug.graphs import graphed
    from qplug.inputs.sampling import sample_pipeline
    from qplug.inputs.text import text_workload
    from qplug.measure.outputs import output_metrics
    from qplug.run.compare import compare

# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "QuantizeError": "qplug.compress.summary",
    "QuantizedConv2d": "qplug.compress.layer",
    "QuantizedLinear": "qplug.compress.layer",
    "Runner": "qplug.compress.runner_cache",
    "Summary": "qplug.compress.quantize",
    "compare": "qplug.run.compare",
    "graphed": "qplug.graphs",
    "inverse_hessian_factor": "qplug.compress.hessian",
    "is_saved": "qplug.compress.checkpoint",
    "load": "qplug.compress.checkpoint",
    "load_companions": "qplug.compress.checkpoint",
    "output_metrics": "qplug.measure.outputs",
    "quantize": "qplug.compress.quantize",
    "sample_pipeline": "qplug.inputs.sampling",
    "save": "qplug.compress.checkpoint",
    "text_workload": "qplug.inputs.text",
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
    "QuantizeError",
    "QuantizedConv2d",
    "QuantizedLinear",
    "Report",
    "Requirement",
    "Result",
    "Runner",
    "Settings",
    "Skip",
    "Statistics",
    "Summary",
    "UsageError",
    "Workload",
    "compare",
    "graphed",
    "hookimpl",
    "inverse_hessian_factor",
    "is_saved",
    "load",
    "load_companions",
    "output_metrics",
    "quantize",
    "sample_pipeline",
    "save",
    "text_workload",
]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("qplug.testing")
    if name not in _LAZY:
        raise AttributeError(f"module 'qplug' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
