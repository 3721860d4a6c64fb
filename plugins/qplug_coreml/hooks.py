"""The hooks of the `coreml` backend."""

from __future__ import annotations

from pathlib import Path

import qplug
from qplug_coreml.options import Options

_INSTALL = "pip install 'coremltools>=9,<10', under Python 3.13 or older on macOS or x86-64 Linux"


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend(
        summary="Core ML packages with palettized weights of 1 to 8 bits",
        options=Options,
        # Where there is no wheel, pip builds a coremltools that imports but lacks its native libraries.
        requires=(qplug.Requirement("coremltools.libmilstoragepython", _INSTALL),),
    )


@qplug.hookimpl
def qplug_plan_export(options: Options) -> qplug.ExportPlan:
    if options.file is not None:
        return qplug.ExportPlan(needs_model=False)
    # Times and outputs depend on the compute units, so each choice of them has its own reference.
    units = "" if options.compute_units == "all" else f":compute_units={options.compute_units}"
    return qplug.ExportPlan(reference=f"nbits=none{units}")


@qplug.hookimpl
def qplug_export_model(
    workload: qplug.Workload | None,
    options: Options,
    destination: Path,
    scratch: Path,
    settings: qplug.Settings,
    repeats: int,
) -> qplug.Export | qplug.Skip:
    from qplug_coreml.export import export_workload, measure_file

    if options.file is not None:
        if not repeats:
            raise qplug.UsageError("path only measures a file; use `qplug run`, or give nbits to write one")
        return measure_file(options.file, options.compute_units, scratch, settings.seed, repeats)
    if workload is None:
        raise qplug.UsageError("coreml needs a model to convert, or path=FILE")
    return export_workload(workload, options, destination, scratch, repeats)
