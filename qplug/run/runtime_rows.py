"""What a worker does for a row in another runtime: it writes the export, and measures that very file."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from qplug.checkpoint.work_folder import work_folder
from qplug.errors import PluginError, UsageError
from qplug.inputs.batches import move_tensors
from qplug.measure.sessions import Session
from qplug.records import Metric, Workload
from qplug.registry import METRICS, RUNTIMES, load_plugin
from qplug.results import Result
from qplug.run.against import fetch, stored_files
from qplug.run.jobs import MeasureInRuntime, Quantize
from qplug.run.measure_session import SessionMeter, Times
from qplug.run.quantizing import write_model
from qplug.run.row import Row
from qplug.run.shapes import measure_further
from qplug.run.tasks import workloads_of
from qplug.run.workloads import choose_device
from qplug.workers.events import Send, Stage

_APART = "the runtime holds one model at a time, so its timings and the baseline's were not interleaved"
# These count the model in torch, which is not what the runtime holds.
_OF_TORCH = ("weight_bytes", "disk_bytes")


def measure(job: MeasureInRuntime, send: Send) -> None:
    candidate = job.candidate
    made, path = Result(candidate.name, "ok"), Path((job.export or job.float_export).out)
    # A pool's rows share the float model, and whichever comes first there writes it.
    if not Path(job.float_export.out).exists():
        floats = _written(job.float_export, send)
        made = floats if candidate.is_baseline or floats.status != "ok" else made
    if job.export is not None:
        made = _written(job.export, send)
    elif candidate.is_given:
        path = fetch(candidate.file or candidate.name, (job.runtime.suffix,))
    try:
        if made.status == "ok":
            _measure_file(job, path, _started_row(candidate.name, made), send)
        else:
            send(replace(made, variant=candidate.name))
    finally:
        # Without `--out` nobody wants it, and the next row needs the room.
        if job.export is not None and job.measure.model.settings.out is None:
            shutil.rmtree(path, ignore_errors=True)


def _written(job: Quantize, send: Send) -> Result:
    shutil.rmtree(job.out, ignore_errors=True)
    try:
        result = write_model(job, send)
    except UsageError as refusal:
        # It comes before the work, and says what the format would hold.
        return Result(job.candidate.name, "skipped", str(refusal))
    finally:
        # A run starts each of its rows afresh.
        shutil.rmtree(work_folder(Path(job.out)), ignore_errors=True)
    _free_device()
    return result


def _started_row(name: str, made: Result) -> Row:
    return Row(
        name,
        layers=made.layers,
        metrics={key: metric for key, metric in made.metrics.items() if key not in _OF_TORCH},
        warnings=list(made.warnings),
        notes=list(made.notes),
        left_bytes=dict(made.left_bytes),
    )


def _measure_file(job: MeasureInRuntime, path: Path, started: Row, send: Send) -> None:
    device = choose_device(job.measure.model.device)
    plugins = [load_plugin(METRICS, name) for name in job.measure.metrics]
    shapes = [(_on_host(workload), settings) for workload, settings in workloads_of(job.measure, send)]
    _free_device()
    send = _watched(send)
    meters = [SessionMeter(*shape, device, plugins, job.measure.repeats, send) for shape in shapes]
    largest = max((workload for workload, _ in shapes), key=_size)
    opened = functools.partial(_opened, job, largest, device, send)
    float_path = None if job.candidate.is_baseline else Path(job.float_export.out)

    apart: Sequence[Times] = ()
    if float_path and job.runtime.exclusive:
        with opened(float_path) as baseline:
            apart = [meter.time([baseline]) for meter in meters]
        started.notes.append(_APART)
    with contextlib.ExitStack() as stack:
        paths = [path, float_path] if float_path and not apart else [path]
        sessions = [stack.enter_context(opened(each)) for each in paths]
        files = sessions[0].files or stored_files(path, (job.runtime.suffix,))
        started.add(Metric("disk_bytes", sum(file.stat().st_size for file in files), "B"))

        def row_at(index: int) -> Result:
            times = meters[index].time(sessions)
            if apart:
                times = {clock: samples + apart[index][clock] for clock, samples in times.items()}
            meters[index].complete(row := copy.deepcopy(started), sessions[0], times)
            return row.result()

        send(first := row_at(0))
        measure_further(first, [functools.partial(row_at, index) for index in range(1, len(meters))], send)


@contextlib.contextmanager
def _opened(
    job: MeasureInRuntime, workload: Workload, device: torch.device, send: Send, path: Path
) -> Iterator[Session]:
    name = job.candidate.runtime
    send(Stage(f"loading the model into {name}"))
    if job.measure.model.settings.trust_remote_code:
        workload = replace(workload, details={**workload.details, "trust_remote_code": True})
    with tempfile.TemporaryDirectory(dir=job.measure.scratch) as scratch:
        session = load_plugin(RUNTIMES, name).hook.qplug_open_model(
            path=path, workload=workload, device=device, scratch=Path(scratch)
        )
        if not isinstance(session, Session):
            raise PluginError(f"qplug_open_model must return a qplug.Session, not {type(session).__name__}")
        with contextlib.closing(session):
            yield session


def _watched(send: Send) -> Send:
    """From here on a runtime may be in control, so a worker that stands still has hung."""
    return lambda event: send(replace(event, watched=True) if isinstance(event, Stage) else event)


def _on_host(workload: Workload) -> Workload:
    inputs = (workload.args, dict(workload.kwargs), list(workload.evaluation))
    args, kwargs, evaluation = move_tensors(inputs, torch.device("cpu"))
    return replace(workload, model=workload.model.cpu(), args=args, kwargs=kwargs, evaluation=evaluation)


def _free_device() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _size(workload: Workload) -> tuple[int, ...]:
    return tuple(int(workload.details.get(name, 0)) for name in ("seq_len", "batch"))
