"""Makes one variant's row: writes or finds its package, and compares that with the run's reference."""

from __future__ import annotations

import dataclasses
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import qplug
from qplug_coreml.call import FlatArguments
from qplug_coreml.conversion import TARGET_MACOS, Conversion, convert_once, converted_package
from qplug_coreml.declared import make_inputs, read_declaration
from qplug_coreml.native import TIMED_METRICS, Outputs, Prediction, predict, why_unavailable
from qplug_coreml.options import COMPILED_SUFFIX, PACKAGE_SUFFIX, ComputeUnits, Options
from qplug_coreml.package import Package, size_on_disk
from qplug_coreml.palettize import palettize
from qplug_coreml.simulate import simulate

QUALITY_METRIC = "psnr_db"
SIMULATION_LIMITS = (
    "the simulated figures show what the tables cost, and are blind to FP16 rounding, overflow and faults of "
    "the conversion; check the package's outputs on a Mac"
)
WARM_LOAD = (
    "load_s is warm if this Mac has loaded the compiled model before, while a package's is always cold; "
    "copy it to a new path for a cold load"
)


def export_workload(
    workload: qplug.Workload, options: Options, destination: Path, scratch: Path, repeats: int
) -> qplug.Export | qplug.Skip:
    """Write the variant's package, and measure it unless `repeats` is 0."""
    conversion = convert_once(workload, scratch)
    folder = destination / f"model{PACKAGE_SUFFIX}"
    start = time.perf_counter()
    tally = palettize(conversion.package, conversion.weights, folder, options.nbits, options.group_size)
    elapsed = qplug.Metric("quantize_s", time.perf_counter() - start, "s")

    warnings = conversion.warnings + [
        f"the argument {name} is a plain number, so the package fixes its value; pass a tensor to vary it"
        for name in FlatArguments(workload).fixed
    ]
    if tally.ungrouped:
        warnings.append(
            f"{tally.ungrouped} of the weights have one table, as group_size does not divide their channels"
        )
    row = qplug.Export(
        str(folder), "not run", _sizes(folder, conversion.package.folder), warnings=tuple(warnings)
    )
    if options.nbits is not None:
        skipped = tally.skipped + Counter(conversion.skipped)
        if not tally.palettized:
            shutil.rmtree(folder)
            return qplug.Skip(f"no weight to palettize ({'; '.join(skipped) or 'the model has none'})")
        parameters = sum(parameter.numel() for parameter in workload.model.parameters())
        # A tied parameter can be two constants of the package.
        coverage = qplug.Metric("coverage", min(1.0, tally.values / parameters))
        row = dataclasses.replace(
            row, metrics=(*row.metrics, coverage, elapsed), quantized=tally.palettized, skipped=dict(skipped)
        )
    return _measure_conversion(row, workload, conversion, options, scratch, repeats) if repeats else row


def _measure_conversion(
    row: qplug.Export,
    workload: qplug.Workload,
    conversion: Conversion,
    options: Options,
    scratch: Path,
    repeats: int,
) -> qplug.Export:
    unavailable = why_unavailable(TARGET_MACOS)

    def run(folder: Path, repeats: int) -> Prediction:
        if unavailable:
            return Prediction(simulate(workload, Package(folder), conversion.weights))
        # coremltools renames inputs that it reserves, so the names are the package's own.
        names = [declared.name for declared in read_declaration(folder).inputs]
        arrays = [tensor.numpy() for tensor in FlatArguments(workload).inputs.values()]
        return predict(folder, dict(zip(names, arrays, strict=True)), options.compute_units, repeats)

    prediction = run(Path(row.path), repeats)
    reference = _remembered(
        scratch / f"workload-{options.compute_units}.npz",
        lambda: (prediction if options.nbits is None else run(conversion.package.folder, 0)).outputs,
    )
    quality = _quality(prediction.outputs, reference, simulated=bool(unavailable))
    return dataclasses.replace(
        row,
        implementation="simulated in torch" if unavailable else _implementation(options.compute_units),
        metrics=(*row.metrics, *prediction.timings, *quality),
        absent=dict.fromkeys(TIMED_METRICS, unavailable) if unavailable else {},
        warnings=(*row.warnings, SIMULATION_LIMITS) if unavailable else row.warnings,
    )


def measure_file(file: Path, units: ComputeUnits, scratch: Path, seed: int, repeats: int) -> qplug.Export:
    """Compare an existing model with the run's FP16 conversion, or without one, with the run's first file."""
    reference = converted_package(scratch) or _first_file(file, scratch)
    declaration = read_declaration(file)
    row = qplug.Export(str(file), "not run", _sizes(file, reference))
    if unavailable := why_unavailable():
        return dataclasses.replace(row, absent=dict.fromkeys((*TIMED_METRICS, QUALITY_METRIC), unavailable))

    inputs = make_inputs(declaration, seed)
    prediction = predict(file, inputs, units, repeats)
    row = dataclasses.replace(
        row,
        implementation=_implementation(units),
        metrics=(*row.metrics, *prediction.timings),
        warnings=(WARM_LOAD,) if file.suffix == COMPILED_SUFFIX else (),
    )
    try:
        if set(read_declaration(reference).inputs) != set(declaration.inputs):
            raise qplug.QplugError("its inputs differ from the reference's in name, type or shape")
        expected = _remembered(
            scratch / f"declared-{units}.npz",
            lambda: (prediction if reference == file else predict(reference, inputs, units, 0)).outputs,
        )
        quality = _quality(prediction.outputs, expected, simulated=False)
    except (qplug.QplugError, RuntimeError) as error:
        # Core ML's own errors are RuntimeErrors. A reference that fails takes none of this file's times.
        return dataclasses.replace(row, absent={QUALITY_METRIC: f"no comparison is possible: {error}"})
    return dataclasses.replace(row, metrics=(*row.metrics, *quality))


def _first_file(file: Path, scratch: Path) -> Path:
    record = scratch / "first-file.txt"
    if not record.exists():
        record.write_text(str(file))
    return Path(record.read_text())


def _implementation(units: ComputeUnits) -> str:
    return f"Core ML, {units}"


def _sizes(model: Path, reference: Path) -> tuple[qplug.Metric, ...]:
    size, reference_size = size_on_disk(model), size_on_disk(reference)
    ratio = [qplug.Metric("disk_ratio", size / reference_size, "x")] if reference_size else []
    return (qplug.Metric("disk_bytes", size, "B"), *ratio)


def _remembered(file: Path, compute: Callable[[], Outputs]) -> Outputs:
    """Outputs that the variants of a run share, though each has a process of its own."""
    if not file.exists():
        partial = file.with_suffix(".partial.npz")
        # The prefix keeps an output named "file" from being taken for savez's own argument.
        np.savez(partial, allow_pickle=False, **{f"_{name}": array for name, array in compute().items()})
        partial.replace(file)
    with np.load(file) as stored:
        return {key.removeprefix("_"): stored[key] for key in stored.files}


def _quality(outputs: Outputs, reference: Outputs, *, simulated: bool) -> list[qplug.Metric]:
    # Converters number the outputs that have no name, so a sole output is paired whatever its name.
    if len(outputs) == len(reference) == 1:
        outputs = dict(zip(reference, outputs.values(), strict=True))
    shapes, expected = ({name: array.shape for name, array in side.items()} for side in (outputs, reference))
    if not shapes or shapes != expected:
        raise qplug.QplugError("its numeric outputs differ from the reference's in name or shape")
    tensors = ([torch.from_numpy(side[name]) for name in reference] for side in (outputs, reference))
    return [dataclasses.replace(metric, simulated=simulated) for metric in qplug.output_metrics(*tensors)]
