"""What a worker does for `qplug quantize`: compress a model, and save or export it."""

from __future__ import annotations

import functools
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from qplug.checkpoint import exporting, unused_tensors
from qplug.checkpoint.export_folder import write_export
from qplug.checkpoint.folder import saved_bytes
from qplug.checkpoint.model_card import describe_calibration
from qplug.checkpoint.reading.floats import float_model, has_read_layers
from qplug.checkpoint.save_and_load import check_saveable, save
from qplug.checkpoint.work_folder import work_folder
from qplug.compress.calibration.source import calibration_for
from qplug.compress.converter import one_by_one
from qplug.compress.summary import Summary
from qplug.errors import UsageError
from qplug.export_format import ExportFormat
from qplug.layers.label import compressed_layers
from qplug.measure.memory import stored_bytes
from qplug.records import Metric, Workload
from qplug.registry import FORMATS, load_plugin
from qplug.results import Result
from qplug.run.compressing import compress, core_options, recovery_for, variant_of
from qplug.run.expert_rounding import SideBySide
from qplug.run.export_plan import ExportPlanner, is_uncompressed
from qplug.run.exporting import export
from qplug.run.held_out import HeldOut, predicts_text
from qplug.run.inspection import AS_IT_IS, NEEDS_A_VARIANT
from qplug.run.jobs import Quantize
from qplug.run.piecewise import Piecewise, loading, prepare_to_write, working_in
from qplug.run.row import Row, unchanged
from qplug.run.tasks import sharing_calibration
from qplug.run.workloads import choose_device, context_of
from qplug.variants.recipe import Recipe
from qplug.variants.resolve import resolve_variant
from qplug.workers.events import Send, Stage

_KEPT = "as in the source, whose codes are kept"


def quantize_and_save(job: Quantize, send: Send) -> None:
    result = write_model(job, send, send)
    send(replace(result, notes=(*result.notes, f"saved in {job.out}")) if result.status == "ok" else result)


def write_model(job: Quantize, send: Send, learn: Send = lambda facts: None) -> Result:
    """Do the job. `learn` gets the facts of the model once it is built."""
    with working_in(work_folder(Path(job.out)), job.model, job.offload) as piecewise:
        result = _make(job, send, learn, piecewise)
    notes = piecewise.notes
    if reason := _needs_whole_model(job):
        notes.append(
            f"the model was loaded whole, and an interruption would have lost the work, since {reason}"
        )
    return replace(result, notes=(*result.notes, *notes)) if result.status == "ok" else result


def _needs_whole_model(job: Quantize) -> str | None:
    if job.candidate.exports:
        return f"{job.candidate.name} converts it in one piece"
    trains = job.candidate != AS_IT_IS and any(each.recover for each in core_options(job.candidate))
    return "recover= trains it" if trains else None


def _make(job: Quantize, send: Send, learn: Send, piecewise: Piecewise) -> Result:
    # A backend that exports traces the workload's call.
    settings = replace(job.model.settings, timed=job.candidate.exports)
    model = replace(job.model, dtype=_stated_dtype(job) or job.model.dtype or "auto", settings=settings)
    workload, facts = piecewise.build(model, send)
    learn(facts)
    # The exports of one run are made in the model's own dtype, which may not be that of its rows in torch.
    workload = sharing_calibration(workload, Path(job.scratch, "export-calibration.pt"))
    with warnings.catch_warnings(record=True) as caught, loading(piecewise):
        warnings.simplefilter("always", UserWarning)
        workload = _for_export(job, workload)
    result = (
        _export_whole(job, workload, send) if job.candidate.exports else _save(job, workload, send, piecewise)
    )
    decoded = (str(each.message) for each in caught if each.category is UserWarning)
    return replace(result, warnings=(*result.warnings, *decoded))


def _stated_dtype(job: Quantize) -> str | None:
    """An uncompressed export has one dtype, so the one that its variant names is the whole model's."""
    variant = None if job.candidate == AS_IT_IS else variant_of(job.candidate)
    if job.format is None or not isinstance(variant, str) or not is_uncompressed(variant):
        return None
    dtype: str | None = resolve_variant(variant).options.dtype
    return dtype


def _for_export(job: Quantize, workload: Workload) -> Workload:
    """Decode those of another tool's codes that the export is to have as floats."""
    if job.format is None or not has_read_layers(workload.model):
        return workload
    if job.candidate != AS_IT_IS and is_uncompressed(variant_of(job.candidate)):
        return replace(workload, model=float_model(workload.model))
    plugin = load_plugin(FORMATS, job.format)
    companions = exporting.companions_of(workload)
    return replace(workload, model=exporting.for_format(workload.model, plugin, companions))


def _save(job: Quantize, workload: Workload, send: Send, piecewise: Piecewise) -> Result:
    has_inputs = bool(workload.calibration or workload.args or workload.kwargs)
    row, variant, changes = Row(job.candidate.name), None, list[str]()
    if job.candidate != AS_IT_IS:
        variant, changes = _planned(job, workload, has_inputs, send)
        variant = None if job.format and is_uncompressed(variant) else variant
    elif not any(compressed_layers(workload.model)):
        raise UsageError(f"{NEEDS_A_VARIANT}, since {job.model.ref} is not compressed yet")
    for change in changes:
        send(Stage(change))
    piecewise.check(workload, variant, described_format(job.format, workload), calibrated=has_inputs)
    source = None
    if variant is not None:
        row, summary = _compress(job, workload, variant, has_inputs, send, piecewise)
        if not summary.quantized:
            return unchanged(job.candidate.name, summary)
        source = summary.calibration_source
    row.notes += changes
    if not job.is_measured:
        prepare_to_write(workload.model)
    calibration = _KEPT if job.candidate == AS_IT_IS else describe_calibration(source, job.model.settings)
    return _write(job, workload, row, calibration, send)


def _compress(
    job: Quantize,
    workload: Workload,
    variant: Recipe | str,
    has_inputs: bool,
    send: Send,
    piecewise: Piecewise,
) -> tuple[Row, Summary]:
    held_out = None
    if predicts_text(workload) and not job.is_measured:
        send(Stage("running the original on held-out text"))
        held_out = HeldOut(workload, piecewise.lent_to, piecewise.store)
    shared = SideBySide(job.helpers, Path(job.scratch), send) if job.helpers else None
    row, summary = compress(
        workload.model,
        job.candidate,
        functools.partial(calibration_for, workload, job.model.settings) if has_inputs else None,
        send,
        random_weights=workload.random_weights,
        device=piecewise.lent_to,
        variant=variant,
        recovery=recovery_for(workload, job.model.settings),
        journal=None if _needs_whole_model(job) else piecewise.journal,
        schedule=shared or one_by_one,
    )
    row.notes += shared.notes if shared else []
    if held_out and summary.quantized:
        send(Stage("running the result on held-out text"))
        held_out.add_to(row)
    return row, summary


def _write(job: Quantize, workload: Workload, row: Row, calibration: str, send: Send) -> Result:
    """`calibration` describes the data for an export's model card."""
    send(Stage("saving"))
    if job.format is None:
        save(workload.model, job.out, companions=workload.companions)
        disk_bytes = saved_bytes(job.out)
    else:
        row.warnings += export_workload(workload, Path(job.out), job.format, calibration)
        out = Path(job.out)
        disk_bytes = sum(path.stat().st_size for path in (out, *out.rglob("*")) if path.is_file())
    row.add(Metric("weight_bytes", stored_bytes(workload.model), "B"), Metric("disk_bytes", disk_bytes, "B"))
    row.add_bits_per_weight(workload.model)
    return row.result()


def _planned(
    job: Quantize, workload: Workload, has_inputs: bool, send: Send
) -> tuple[Recipe | str, list[str]]:
    """Refuse now what could not be written after the work. Give the variant, and a note on each change."""
    given, model = variant_of(job.candidate), workload.model
    if job.format is None:
        check_saveable(model, Path(job.out), workload.companions)
        return given, []
    send(Stage(f"checking that {job.format} can hold it"))
    return planner_for(workload, job.format, choose_device(job.model.device), has_inputs).plan(given)


def described_format(format: str | None, workload: Workload) -> ExportFormat | None:
    if format is None:
        return None
    return exporting.describe_format(
        load_plugin(FORMATS, format), workload.model, exporting.companions_of(workload)
    )


def planner_for(workload: Workload, format: str, device: torch.device, calibrated: bool) -> ExportPlanner:
    model = workload.model
    # Their folder may be gone when the work is done.
    unused_tensors.keep(model, unused_tensors.unused_tensors(model))
    context = context_of(workload, device, calibrated)
    return ExportPlanner(load_plugin(FORMATS, format), model, exporting.companions_of(workload), context)


def export_workload(workload: Workload, out: Path, format: str, calibration: str) -> list[str]:
    """Write the export, and give the format's warnings. `calibration` is for the model card."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        exporting.write_model(
            workload.model, out, load_plugin(FORMATS, format), exporting.companions_of(workload), calibration
        )
    return list(dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning))


def _export_whole(job: Quantize, workload: Workload, send: Send) -> Result:
    out, scratch = Path(job.out), Path(job.scratch)
    send(Stage("exporting"))
    products = scratch / "product"
    result = export(job.candidate.name, workload, job.model.settings, products, scratch, repeats=0)
    if result.status == "ok":
        # As a folder already, `out` cannot be taken for the name of a single product.
        out.mkdir(parents=True, exist_ok=True)
        write_export(out, lambda staging: [shutil.move(each, staging) for each in products.iterdir()])
    return result
