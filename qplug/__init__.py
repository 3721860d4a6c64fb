"""Find out which compression to ship for a model on this machine. Plugins use only the names here."""

from __future__ import annotations

import ast
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from qplug.codes import Codes as Codes
from qplug.errors import CheckpointError as CheckpointError
from qplug.errors import FormatError as FormatError
from qplug.errors import PluginError as PluginError
from qplug.errors import QplugError as QplugError
from qplug.errors import UsageError as UsageError
from qplug.export_format import ExportFormat as ExportFormat
from qplug.export_format import ModelCard as ModelCard
from qplug.file_names import first_part as first_part
from qplug.file_names import parts_of as parts_of
from qplug.hookspecs import hookimpl as hookimpl
from qplug.known_formats import E2M1 as E2M1
from qplug.known_formats import KNOWN_FORMATS as KNOWN_FORMATS
from qplug.records import Backend as Backend
from qplug.records import Calibration as Calibration
from qplug.records import ChangedInput as ChangedInput
from qplug.records import Context as Context
from qplug.records import Examples as Examples
from qplug.records import Export as Export
from qplug.records import ExportPlan as ExportPlan
from qplug.records import Metric as Metric
from qplug.records import Plan as Plan
from qplug.records import Requirement as Requirement
from qplug.records import Settings as Settings
from qplug.records import Skip as Skip
from qplug.records import Statistics as Statistics
from qplug.records import Workload as Workload
from qplug.results import Report as Report
from qplug.results import Result as Result
from qplug.runtime import ModelFacts as ModelFacts
from qplug.runtime import Runtime as Runtime
from qplug.runtime import WindowScore as WindowScore
from qplug.stored_model import StoredModel as StoredModel
from qplug.weight_format import E4M3 as E4M3
from qplug.weight_format import WeightFormat as WeightFormat

# These need torch, which takes seconds to import, so they load on first use.
if TYPE_CHECKING:
    from qplug.checkpoint.exporting import export as export
    from qplug.checkpoint.folder import is_saved as is_saved
    from qplug.checkpoint.libraries import skeleton_of as skeleton_of
    from qplug.checkpoint.reading.finding import is_readable as is_readable
    from qplug.checkpoint.save_and_load import load as load
    from qplug.checkpoint.save_and_load import load_companions as load_companions
    from qplug.checkpoint.save_and_load import save as save
    from qplug.compress.disk_store import DiskStore as DiskStore
    from qplug.compress.quantize import quantize as quantize
    from qplug.compress.recovery.request import Recovery as Recovery
    from qplug.compress.summary import QuantizeError as QuantizeError
    from qplug.compress.summary import Summary as Summary
    from qplug.graphs.capacity import first_capacity as first_capacity
    from qplug.graphs.capacity import next_capacity as next_capacity
    from qplug.graphs.decoder import Capture as Capture
    from qplug.graphs.decoder import Decoder as Decoder
    from qplug.graphs.handle import graphed as graphed
    from qplug.hf.compressed_experts import ExpertsQuantizer as ExpertsQuantizer
    from qplug.inputs.answers import class_examples as class_examples
    from qplug.inputs.answers import generate_texts as generate_texts
    from qplug.inputs.answers import with_generated_tokens as with_generated_tokens
    from qplug.inputs.batches import model_device as model_device
    from qplug.inputs.batches import run_batch as run_batch
    from qplug.inputs.components import Components as Components
    from qplug.inputs.images import holds_images as holds_images
    from qplug.inputs.images import read_images as read_images
    from qplug.inputs.questions import read_tasks as read_tasks
    from qplug.inputs.sampling import sample_pipeline as sample_pipeline
    from qplug.inputs.sounds import Sound as Sound
    from qplug.inputs.sounds import read_sounds as read_sounds
    from qplug.inputs.text import text_workload as text_workload
    from qplug.layers.hub_kernels import without_hub_kernels as without_hub_kernels
    from qplug.layers.interception import has_active_dropout as has_active_dropout
    from qplug.layers.interception import is_intercepted as is_intercepted
    from qplug.layers.linear_and_conv import QuantizedConv2d as QuantizedConv2d
    from qplug.layers.linear_and_conv import QuantizedLinear as QuantizedLinear
    from qplug.layers.mixin import Mixin as Mixin
    from qplug.layers.preparing_runner import PreparingRunner as PreparingRunner
    from qplug.layers.runner_cache import Runner as Runner
    from qplug.layers.snapshot import Snapshot as Snapshot
    from qplug.measure.outputs import class_scores as class_scores
    from qplug.measure.outputs import kl_divergence as kl_divergence
    from qplug.measure.outputs import output_metrics as output_metrics
    from qplug.measure.room import require_memory as require_memory
    from qplug.measure.sessions import LanguageSession as LanguageSession
    from qplug.measure.sessions import Session as Session
    from qplug.methods.distillation import Trainable as Trainable
    from qplug.methods.error_feedback import feed_errors_back as feed_errors_back
    from qplug.methods.gptq import round_weight as round_weight
    from qplug.methods.hessian import inverse_hessian_factor as inverse_hessian_factor
    from qplug.run.compare import compare as compare
    from qplug.run.placement import baseline_in_place as baseline_in_place

# An import above of the form `name as name` is all that it takes to export a name. Type checkers read it
# so, and this reads the same lines, as the lazy_loader package does with a stub.
_MODULE_OF = {
    alias.asname: str(node.module)
    for node in ast.walk(ast.parse(pkgutil.get_data(__name__, "__init__.py") or b""))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}
if not TYPE_CHECKING:  # A type checker would take a computed list for an empty one.
    __all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in ("hf", "testing"):
        return importlib.import_module(f"qplug.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'qplug' has no attribute {name!r}")
    # Whoever can make a compressed layer must get a `save_pretrained` that knows it.
    importlib.import_module("qplug.hf")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
