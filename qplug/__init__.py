"""Find out which compression to ship for a model on this machine. Plugins use only the names here."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from qplug.errors import CheckpointError, FormatError, PluginError, QplugError, UsageError
from qplug.hookspecs import hookimpl
from qplug.records import (
    Backend,
    Calibration,
    Codes,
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
    from qplug.checkpoint.exporting import export
    from qplug.checkpoint.folder import is_saved
    from qplug.checkpoint.save_and_load import load, load_companions, save
    from qplug.compress.quantize import quantize
    from qplug.compress.recovery.request import Recovery
    from qplug.compress.summary import QuantizeError, Summary
    from qplug.graphs.decoder import Capture, Decoder
    from qplug.graphs.handle import graphed
    from qplug.inputs.batches import model_device, run_batch
    from qplug.inputs.components import Components
    from qplug.inputs.images import holds_images, read_images
    from qplug.inputs.questions import read_tasks
    from qplug.inputs.sampling import sample_pipeline
    from qplug.inputs.text import text_workload
    from qplug.layers.linear_and_conv import QuantizedConv2d, QuantizedLinear
    from qplug.layers.runner_cache import Runner
    from qplug.measure.outputs import class_scores, output_metrics
    from qplug.methods.distillation import Trainable
    from qplug.methods.error_feedback import feed_errors_back
    from qplug.methods.hessian import inverse_hessian_factor
    from qplug.run.compare import compare


# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "qplug.checkpoint.exporting": ("export",),
    "qplug.checkpoint.folder": ("is_saved",),
    "qplug.checkpoint.save_and_load": ("load", "load_companions", "save"),
    "qplug.compress.quantize": ("quantize",),
    "qplug.compress.recovery.request": ("Recovery",),
    "qplug.compress.summary": ("QuantizeError", "Summary"),
    "qplug.graphs.decoder": ("Capture", "Decoder"),
    "qplug.graphs.handle": ("graphed",),
    "qplug.inputs.batches": ("model_device", "run_batch"),
    "qplug.inputs.components": ("Components",),
    "qplug.inputs.images": ("holds_images", "read_images"),
    "qplug.inputs.questions": ("read_tasks",),
    "qplug.inputs.sampling": ("sample_pipeline",),
    "qplug.inputs.text": ("text_workload",),
    "qplug.layers.linear_and_conv": ("QuantizedConv2d", "QuantizedLinear"),
    "qplug.layers.runner_cache": ("Runner",),
    "qplug.measure.outputs": ("class_scores", "output_metrics"),
    "qplug.methods.distillation": ("Trainable",),
    "qplug.methods.error_feedback": ("feed_errors_back",),
    "qplug.methods.hessian": ("inverse_hessian_factor",),
    "qplug.run.compare": ("compare",),
}

__all__ = [
    "Backend",
    "Calibration",
    "Capture",
    "CheckpointError",
    "Codes",
    "Components",
    "Context",
    "Decoder",
    "Export",
    "ExportPlan",
    "FormatError",
    "Metric",
    "Plan",
    "PluginError",
    "QplugError",
    "QuantizeError",
    "QuantizedConv2d",
    "QuantizedLinear",
    "Recovery",
    "Report",
    "Requirement",
    "Result",
    "Runner",
    "Settings",
    "Skip",
    "Statistics",
    "Summary",
    "Trainable",
    "UsageError",
    "Workload",
    "class_scores",
    "compare",
    "export",
    "feed_errors_back",
    "graphed",
    "holds_images",
    "hookimpl",
    "inverse_hessian_factor",
    "is_saved",
    "load",
    "load_companions",
    "model_device",
    "output_metrics",
    "quantize",
    "read_images",
    "read_tasks",
    "run_batch",
    "sample_pipeline",
    "save",
    "text_workload",
]


def __getattr__(name: str) -> Any:
    if name in ("hf", "testing"):
        return importlib.import_module(f"qplug.{name}")
    for module, names in _LAZY.items():
        if name in names:
            # Whoever can make a compressed layer must get a `save_pretrained` that knows it.
            importlib.import_module("qplug.hf")
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'qplug' has no attribute {name!r}")
