"""Converts a workload to an FP16 package, once for all the variants of a run."""

from __future__ import annotations

import dataclasses
import gc
import json
import shutil
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np

import qplug
from qplug_coreml.call import FlatCall
from qplug_coreml.graph import capture
from qplug_coreml.package import Package, main_block, program_file
from qplug_coreml.precision import may_be_fp16
from qplug_coreml.weights import Weight, find_weights

# Tables of 3 bits, and tables for groups of channels, exist from iOS 18 and macOS 15 on.
TARGET = ct.target.iOS18
TARGET_MACOS = 15

# These multiply a normalisation into the weights, which then equal no parameter and span a wider range.
_WEIGHT_CHANGING_PASSES = {"common::fuse_conv_batchnorm", "common::fuse_conv_scale"}


@dataclass(frozen=True)
class Conversion:
    package: Package
    weights: dict[str, Weight]
    skipped: dict[str, int]
    warnings: list[str]


def converted_package(scratch: Path) -> Path | None:
    """The run's FP16 package, if a variant has made it."""
    return _folder(scratch) if _record(scratch).exists() else None


def convert_once(workload: qplug.Workload, scratch: Path) -> Conversion:
    if converted_package(scratch) is None:
        _convert_and_record(workload, scratch)
    record = json.loads(_record(scratch).read_bytes())
    weights = {name: Weight(**fields) for name, fields in record["weights"].items()}
    return Conversion(Package(_folder(scratch)), weights, record["skipped"], record["warnings"])


def _folder(scratch: Path) -> Path:
    return scratch / "fp16.mlpackage"


def _record(scratch: Path) -> Path:
    return scratch / "conversion.json"


def _convert_and_record(workload: qplug.Workload, scratch: Path) -> None:
    refusal = scratch / "refusal.txt"
    if refusal.exists():
        raise qplug.QplugError(refusal.read_text())
    weights_in_fp32 = 4 * sum(each.numel() for each in workload.model.parameters())
    qplug.require_memory(weights_in_fp32, "Core ML's converter, which holds the whole model in FP32,")
    call = FlatCall(workload)
    try:
        parameters, warnings = _convert(call, _folder(scratch))
    except (OSError, MemoryError):
        raise
    except Exception as error:
        reason = _explain(error)
        refusal.write_text(reason)
        raise qplug.QplugError(reason) from error
    # The converter's graph holds a copy of the weights, in reference cycles.
    gc.collect()
    weights, skipped = find_weights(Package(_folder(scratch)), {n: call.get_parameter(n) for n in parameters})
    fields = {name: dataclasses.asdict(weight) for name, weight in weights.items()}
    record = {"weights": fields, "skipped": skipped, "warnings": warnings}
    # The record appears last and whole, so that a killed worker's conversion is done again.
    partial = _record(scratch).with_suffix(".partial")
    partial.write_text(json.dumps(record))
    partial.replace(_record(scratch))


def _explain(error: Exception) -> str:
    if isinstance(error, qplug.QplugError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{type(error).__name__}: {first_line}"
    # coremltools only logs which operation it was converting, but its frame still holds the node.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "convert_single_node":
            return f"Core ML cannot run {frame.f_locals['node'].kind} as this model uses it ({cause})"
    return f"the model cannot be converted to Core ML ({cause})"


def _convert(call: FlatCall, folder: Path) -> tuple[list[str], list[str]]:
    """Write the package, and return the names of the parameters that may be palettized, and any warnings."""
    captured = capture(call)
    pipeline = ct.PassPipeline.DEFAULT
    pipeline.remove_passes(_WEIGHT_CHANGING_PASSES)
    shutil.rmtree(folder, ignore_errors=True)
    inputs = [
        ct.TensorType(name, tensor.shape, np.float16 if tensor.is_floating_point() else np.int32)
        for name, tensor in call.inputs.items()
    ]
    model = ct.convert(
        captured.program,
        inputs=inputs,
        outputs=[ct.TensorType(name) for name in captured.output_names],
        minimum_deployment_target=TARGET,
        compute_precision=ct.transform.FP16ComputePrecision(may_be_fp16),
        pass_pipeline=pipeline,
        package_dir=str(folder),
        skip_model_load=True,
    )
    spec = model.get_spec()
    _merge_repeated_outputs(spec, captured.output_names)
    program_file(folder).write_bytes(spec.SerializeToString())
    return captured.parameters, captured.warnings


def _merge_repeated_outputs(spec: Any, names: list[str]) -> None:
    """Keep the first of the outputs that are one value: coremltools gives them all one garbled name."""
    given = [output.name for output in spec.description.output]
    for index, name in reversed(list(enumerate(given))):
        if name in given[:index]:
            del spec.description.output[index], main_block(spec).outputs[index]
        elif name != names[index]:
            ct.utils.rename_feature(spec, name, names[index], rename_inputs=False)
