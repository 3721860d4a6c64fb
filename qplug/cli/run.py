"""`qplug run`."""

from typing import Annotated

import typer

from qplug.checkpoint.folder import is_saved
from qplug.cli import flags
from qplug.cli.device_flags import RowDeviceFlags
from qplug.cli.flag_groups import ModelFlags, with_flag_groups
from qplug.cli.session import session
from qplug.errors import UsageError, suggest
from qplug.inputs.questions import read_tasks
from qplug.registry import RUNTIMES, plugin_names
from qplug.results import BASELINE
from qplug.run.checks import check_recipe, check_runtimes, check_variant
from qplug.run.lineup import Lineup
from qplug.run.scheduler import RowScheduler
from qplug.runtime import TORCH
from qplug.variants.syntax import parse_variants


@with_flag_groups
def run(
    *,
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="VARIANTS",
            help="Each backend[:option=value]..., joined by commas. By default a few that could win.",
        ),
    ] = None,
    subject: ModelFlags,
    spread: RowDeviceFlags,
    recipe: flags.Recipe = None,
    runtime: Annotated[
        str,
        typer.Option(metavar="NAME,...", help="Where the rows run: torch, llama.cpp, onnxruntime or vllm."),
    ] = TORCH,
    against: Annotated[
        str | None,
        typer.Option(metavar="REF,...", help="Models that others compressed: folders, files or hub names."),
    ] = None,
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
    runtimes = _runtime_names(runtime)
    if tasks is not None and TORCH not in runtimes:
        raise UsageError("--tasks are answered in torch alone; add torch to --runtime, or leave them out")
    refs = () if against is None else _listed("--against", against)
    variants = [] if backends is None else parse_variants(backends)
    if taken := {BASELINE, recipe, *(each.text for each in variants)}.intersection(refs):
        raise UsageError(f"--against {min(map(str, taken))} has the name of another row; put ./ before it")
    # A saved model is compressed already, and is measured as it is.
    is_chosen = backends is not None or recipe is not None or bool(model.ref and is_saved(model.ref))
    devices = spread.choose(model.device, spread.each_device)
    with session("run", timeout, format, out, devices, wide=wide) as (workers, builder):
        candidates = [check_variant(workers, variant.text) for variant in variants]
        if recipe is not None:
            candidates.append(check_recipe(workers, recipe))
        lineup = check_runtimes(workers, runtimes, Lineup(candidates if is_chosen else None, against=refs))
        RowScheduler(workers, builder, shapes).compare(model, lineup, repeats, reload)


def _runtime_names(text: str) -> tuple[str, ...]:
    names, known = _listed("--runtime", text), [TORCH, *plugin_names(RUNTIMES)]
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"unknown runtime {unknown[0]!r}; {suggest(unknown[0], known)}")
    return names


def _listed(flag: str, text: str) -> tuple[str, ...]:
    if not (names := tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))):
        raise UsageError(f"{flag} is empty; give names joined by commas, or leave it out")
    return names
