"""What a worker does for `qplug quantize`."""

from __future__ import annotations

import functools
import shutil
from dataclasses import replace
from pathlib import Path

from qplug.compress.calibration import calibration_for
from qplug.compress.checkpoint import save, saved_bytes
from qplug.measure.memory import stored_bytes
from qplug.records import Metric
from qplug.results import Result
from qplug.run.compressing import compress
from qplug.run.events import Send, Stage
from qplug.run.exporting import export
from qplug.run.jobs import Quantize
from qplug.run.row import unchanged
from qplug.run.tasks import build
from qplug.run.workloads import choose_device


def quantize_and_save(job: Quantize, send: Send) -> None:
    result = _export(job, send) if job.candidate.exports else _save(job, send)
    send(replace(result, notes=(*result.notes, f"saved in {job.out}")) if result.status == "ok" else result)


def _save(job: Quantize, send: Send) -> Result:
    workload, facts = build(job.model, send, offload=job.offload)
    send(facts)
    row, summary = compress(
        workload.model,
        job.candidate,
        functools.partial(calibration_for, workload, job.model.settings),
        send,
        random_weights=workload.random_weights,
        device=choose_device(job.model.device) if job.offload else None,
    )
    if not summary.quantized:
        return unchanged(job.candidate.name, summary)
    send(Stage("saving"))
    save(workload.model, job.out, companions=workload.companions)
    row.add(Metric("weight_bytes", stored_bytes(workload.model), "B"))
    row.add(Metric("disk_bytes", saved_bytes(job.out), "B"))
    row.add_bits_per_weight(workload.model)
    return row.result()


def _export(job: Quantize, send: Send) -> Result:
    out, scratch = Path(job.out), Path(job.scratch)
    workload, facts = build(job.model, send, offload=job.offload)
    send(facts)
    send(Stage("exporting"))
    # Written aside, so that an export that fails leaves nothing in `out`.
    staging = scratch / "product"
    result = export(job.candidate.name, workload, job.model.settings, staging, scratch, repeats=0)
    if result.status == "ok":
        out.mkdir(parents=True, exist_ok=True)
        for product in staging.iterdir():
            shutil.move(product, out)
    return result
