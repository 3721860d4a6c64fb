"""What a worker does for `qplug quantize`: compress a model, and save or export it."""

from __future__ import annotations

import functools
import shutil
from dataclasses import replace
from pathlib import Path

from qplug.checkpoint import exporting
from qplug.checkpoint.folder import saved_bytes
from qplug.checkpoint.save_and_load import save
from qplug.compress.calibration.source import calibration_for
from qplug.measure.memory import stored_bytes
from qplug.records import Metric, Workload
from qplug.registry import FORMATS, load_plugin
from qplug.results import Result
from qplug.run.compressing import compress, recovery_for, variant_of
from qplug.run.exporting import export
from qplug.run.jobs import Quantize
from qplug.run.row import unchanged
from qplug.run.tasks import build
from qplug.run.workloads import choose_device
from qplug.variants.recipe import Recipe
from qplug.workers.events import Send, Stage


def quantize_and_save(job: Quantize, send: Send) -> None:
    # A backend that exports traces the workload's call.
    settings = replace(job.model.settings, timed=job.candidate.exports)
    model = replace(job.model, dtype=job.model.dtype or "auto", settings=settings)
    workload, facts = build(model, send, offload=job.offload)
    send(facts)
    result = (_export_whole if job.candidate.exports else _save)(job, workload, send)
    send(replace(result, notes=(*result.notes, f"saved in {job.out}")) if result.status == "ok" else result)


def _save(job: Quantize, workload: Workload, send: Send) -> Result:
    variant, changes = _settled(job, workload)
    for change in changes:
        send(Stage(change))
    has_inputs = workload.calibration or workload.args or workload.kwargs
    row, summary = compress(
        workload.model,
        job.candidate,
        functools.partial(calibration_for, workload, job.model.settings) if has_inputs else None,
        send,
        random_weights=workload.random_weights,
        device=choose_device(job.model.device) if job.offload else None,
        variant=variant,
        recovery=recovery_for(workload, job.model.settings),
    )
    if not summary.quantized:
        return unchanged(job.candidate.name, summary)
    send(Stage("saving"))
    if job.format is None:
        save(workload.model, job.out, companions=workload.companions)
        disk_bytes = saved_bytes(job.out)
    else:
        exporting.export(workload.model, job.out, job.format, companions=workload.companions)
        out = Path(job.out)
        disk_bytes = sum(path.stat().st_size for path in (out, *out.glob("*")) if path.is_file())
    row.notes += changes
    row.add(Metric("weight_bytes", stored_bytes(workload.model), "B"), Metric("disk_bytes", disk_bytes, "B"))
    row.add_bits_per_weight(workload.model)
    return row.result()


def _settled(job: Quantize, workload: Workload) -> tuple[Recipe | str, list[str]]:
    """The variant as the job's format can hold it, and a note on each change."""
    given = variant_of(job.candidate)
    if job.format is None:
        return given, []
    plugin = load_plugin(FORMATS, job.format)
    texts = given.variants if isinstance(given, Recipe) else [given]
    settled = {
        text: exporting.settle_variant(plugin, text, workload.model, workload.companions) for text in texts
    }
    notes = [f"{job.format} needs {new} in place of {old}" for old, new in settled.items() if new != old]
    if isinstance(given, Recipe):
        return Recipe({glob: settled.get(text, text) for glob, text in given.layers.items()}), notes
    return settled[given], notes


def _export_whole(job: Quantize, workload: Workload, send: Send) -> Result:
    out, scratch = Path(job.out), Path(job.scratch)
    send(Stage("exporting"))
    # Written aside, so that an export that fails leaves nothing in `out`.
    staging = scratch / "product"
    result = export(job.candidate.name, workload, job.model.settings, staging, scratch, repeats=0)
    if result.status == "ok":
        out.mkdir(parents=True, exist_ok=True)
        for product in staging.iterdir():
            shutil.move(product, out)
    return result
