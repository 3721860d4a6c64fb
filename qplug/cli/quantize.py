"""`qplug quantize`."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from qplug.checkpoint.export_folder import check_empty
from qplug.checkpoint.ownership import describe_set_aside, free_subfolder
from qplug.checkpoint.work_folder import parts_in, tidy, work_folder
from qplug.cli import flags
from qplug.cli.device_flags import HelperFlags
from qplug.cli.flag_groups import ModelFlags, with_flag_groups
from qplug.cli.progress import say
from qplug.cli.session import session
from qplug.errors import UsageError
from qplug.registry import FORMATS, find_entry_point
from qplug.run.checks import check_recipe, check_variant
from qplug.run.devices import take_helpers
from qplug.run.inspection import AS_IT_IS, NEEDS_A_VARIANT, Candidate
from qplug.run.scheduler import RowScheduler


@with_flag_groups
def quantize(
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the compressed model.")],
    backend: Annotated[
        str | None, typer.Option(metavar="VARIANT", help="One variant: backend[:option=value]...")
    ] = None,
    subject: ModelFlags,
    recipe: flags.Recipe = None,
    export: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT", help="Write comfyui, compressed-tensors, gguf or onnx, and no checkpoint."
        ),
    ] = None,
    offload: Annotated[
        bool, typer.Option("--offload", help="Keep the model on the CPU, and move one block at a time.")
    ] = False,
    spread: HelperFlags,
    timeout: flags.Timeout = flags.NO_LIMIT,
    format: flags.Format = "table",
) -> None:
    """Compress one model and save it."""
    # A model that is compressed already needs neither, and is written as it is.
    if (backend is None) == (recipe is None) and (backend is not None or subject.spec().ref is None):
        raise UsageError(NEEDS_A_VARIANT)
    if backend is not None and "," in backend:
        raise UsageError(f"--backend takes one variant, not {backend!r}; qplug run compares several")
    if export is not None:
        find_entry_point(FORMATS, export)
    model = subject.spec()
    flags.check_writable(out)
    devices = replace(spread.choose(model.device), led_from_here=True)
    with _saying_what_is_kept(out), session("run", timeout, format, None, devices) as (workers, builder):
        pool, helpers = take_helpers(workers)
        candidate = AS_IT_IS
        if backend is not None or recipe is not None:
            candidate = (
                check_recipe(pool, recipe) if recipe is not None else check_variant(pool, str(backend))
            )
        _check_destination(candidate, out, export)
        if helpers and (candidate.exports or candidate == AS_IT_IS):
            raise UsageError(
                "leave out --devices and --cluster, which would be ignored: no experts are rounded"
            )
        aside = free_subfolder(out)
        RowScheduler(pool, builder).quantize(model, candidate, out, offload, export, helpers)
        if aside.is_dir():
            builder.warn(describe_set_aside(aside))


@contextlib.contextmanager
def _saying_what_is_kept(out: Path) -> Iterator[None]:
    try:
        yield
    finally:
        tidy(folder := work_folder(out))
        if parts_in(folder):
            say(f"the finished layers are in {folder}; give the same command to go on, or delete that folder")


def _check_destination(candidate: Candidate, out: Path, export: str | None) -> None:
    if not candidate.needs_model:
        raise UsageError(f"{candidate.name} measures a file as it is and writes nothing; use qplug run")
    if candidate.exports and export:
        raise UsageError(f"{candidate.name} writes a format of its own; leave out --export")
    if candidate.exports or export:
        check_empty(out)
    flags.check_model_folder(out)
