"""`qplug run`."""

from typing import Annotated

import typer

from qplug.checkpoint.folder import is_saved
from qplug.cli import flags
from qplug.cli.device_flags import RowDeviceFlags
from qplug.cli.flag_groups import ModelFlags, with_flag_groups
from qplug.cli.session import session
from qplug.errors import UsageError
from qplug.inputs.questions import read_tasks
from qplug.run.checks import check_recipe, check_variant
from qplug.run.scheduler import RowScheduler
from qplug.variants.syntax import parse_variants


@with_flag_groups
def run(
    *,
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="VARIANTS",
            help=f"Each backend[:option=value]..., joined by commas. By default {flags.DEFAULT_BACKENDS}.",
        ),
    ] = None,
    subject: ModelFlags,
    spread: RowDeviceFlags,
    recipe: flags.Recipe = None,
    tasks: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...", help="lm-eval's tasks, or .jsonl files of multiple-choice questions."
        ),
    ] = None,
    task_samples: Annotated[
        int | None, flags.count("The most questions of each task. By default all.")
    ] = None,
    repeats: flags.Repeats = None,
    reload: Annotated[
        bool, typer.Option(help="Save and reload each model, for its size on disk and its load time.")
    ] = True,
    timeout: flags.Timeout = flags.NO_LIMIT,
    format: flags.Format = "table",
    wide: flags.Wide = False,
    out: flags.Out = None,
) -> None:
    """Compare variants of one model with its uncompressed baseline."""
    if task_samples is not None and tasks is None:
        raise UsageError("--task-samples counts the questions of --tasks; give both or neither")
    model, shapes = subject.spec_and_shapes(out)
    model = model.with_settings({"tasks": tasks, "task_samples": task_samples})
    # A fault in a file of questions should show before any model loads.
    read_tasks(model.settings)
    # A saved model is compressed already, and is measured as it is.
    if backends is None and recipe is None and not (model.ref and is_saved(model.ref)):
        backends = flags.DEFAULT_BACKENDS
    variants = [] if backends is None else parse_variants(backends)
    devices = spread.choose(model.device, spread.each_device)
    with session("run", timeout, format, out, devices, wide=wide) as (workers, builder):
        candidates = [check_variant(workers, variant.text) for variant in variants]
        if recipe is not None:
            candidates.append(check_recipe(workers, recipe))
        RowScheduler(workers, builder, shapes).compare(model, candidates, repeats, reload)
