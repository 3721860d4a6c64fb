"""`qplug tune`."""

import contextlib
import math
import re
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from qplug.checkpoint.export_folder import check_empty
from qplug.checkpoint.folder import TUNING_JOURNAL, is_saved
from qplug.cli import flags
from qplug.cli.device_flags import DeviceFlags
from qplug.cli.flag_groups import ModelFlags, with_flag_groups
from qplug.cli.session import session
from qplug.errors import UsageError, suggest
from qplug.registry import FORMATS, find_entry_point
from qplug.run.checks import check_layer_variants
from qplug.tune.goal import TASK_METRICS, ClockName, Goal, Limit, Objective, SizeLimit
from qplug.tune.scheduler import run_search
from qplug.variants.syntax import parse_variants

# The range that each limit must lie inside. Equal outputs have a PSNR of 100.
_LIMITS: dict[str, tuple[str, float, float]] = {
    "psnr_db": ("--min-psnr", 0, 100),
    "rel_error": ("--max-error", 1e-12, 1e3),
    "kl": ("--max-kl", 1e-12, 1e3),
    "top1_agreement": ("--min-agreement", 0, 1),
}
_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)
MAX_BITS = 32


@with_flag_groups
def tune(
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the model, recipe and report.")],
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="VARIANTS",
            help=f"By default all widths for a size or an export, and else {flags.DEFAULT_BACKENDS}.",
        ),
    ] = None,
    subject: ModelFlags,
    spread: DeviceFlags,
    min_psnr: Annotated[float | None, typer.Option(metavar="DB", help="The least psnr_db.")] = None,
    max_error: Annotated[float | None, typer.Option(metavar="SHARE", help="The most rel_error.")] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="NATS", help="The most kl; needs --data.")] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The least top1_agreement, such as 0.95; needs --data."),
    ] = None,
    limit: Annotated[
        str | None,
        typer.Option(
            metavar="METRIC=VALUE", help="The worst value of any metric of quality, as in wer_change=0.02."
        ),
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most bytes on disk, such as 18GB or 700MiB.")
    ] = None,
    max_bits: Annotated[
        float | None, typer.Option(metavar="BITS", help="The most bits_per_weight of the compressed layers.")
    ] = None,
    export: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Search what such a format as gguf holds, and write that."),
    ] = None,
    objective: Annotated[
        Objective | None,
        typer.Option(help="What a quality limit makes small: latency by default; decode is a token's time."),
    ] = None,
    clock: Annotated[
        ClockName | None, typer.Option(help="Which latency. By default device time where there is any.")
    ] = None,
    repeats: flags.Repeats = None,
    timeout: flags.Timeout = flags.NO_LIMIT,
    format: flags.Format = "table",
    wide: flags.Wide = False,
) -> None:
    """Choose a backend for each layer within a limit on quality or size, and save the model."""
    values = {"psnr_db": min_psnr, "rel_error": max_error, "kl": max_kl, "top1_agreement": min_agreement}
    given = [Limit(metric, value) for metric, value in values.items() if value is not None]
    bound = _limit(given + ([] if limit is None else [_parse_limit(limit)]), max_size, max_bits)
    goal, model = _goal(bound, objective, clock, export), subject.spec(out)
    if goal.is_timed:
        backends = flags.DEFAULT_BACKENDS if backends is None else backends
    elif repeats is not None:
        raise UsageError("nothing is timed for --max-size, --max-bits or --export; leave out --repeats")
    else:
        # As in `qplug quantize`, so that what stays float keeps its size and the recipe gives the same model.
        model = replace(model, dtype=model.dtype or "auto")
    variants = [] if backends is None else [variant.text for variant in parse_variants(backends)]
    if export is not None:
        find_entry_point(FORMATS, export)
        if is_saved(out) or not (out / TUNING_JOURNAL).exists():
            check_empty(out)
    flags.check_model_folder(out)
    with session("run", timeout, format, out, spread.choose(model.device), wide=wide) as (workers, builder):
        candidates = [check_layer_variants(workers, variant, [variant], "tune") for variant in variants]
        run_search(workers, builder, model, candidates, goal, repeats, out)


def _goal(
    limit: Limit | SizeLimit, objective: Objective | None, clock: ClockName | None, export: str | None
) -> Goal:
    is_sized = isinstance(limit, SizeLimit)
    if is_sized and objective not in (None, "size"):
        raise UsageError("--max-size and --max-bits seek the least loss; leave out --objective")
    if export is not None and objective not in (None, "size"):
        raise UsageError(f"times in torch do not hold for {export}; use --objective size with --export")
    objective = objective or ("size" if is_sized or export is not None else "latency")
    if clock is not None and objective != "latency":
        raise UsageError("--clock concerns only --objective latency; leave it out")
    return Goal(limit, objective, clock, export)


def parse_size(text: str) -> int:
    if match := _SIZE.fullmatch(text.strip()):
        amount, prefix, is_binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if count := int(Decimal(amount) * (1024 if is_binary else 1000) ** power):
            return count
    raise UsageError(f"--max-size takes a size above 0, such as 18GB, 700MB or 1.5GiB, not {text!r}")


def _parse_limit(text: str) -> Limit:
    metric, _, number = (part.strip() for part in text.partition("="))
    known = dict.fromkeys([*TASK_METRICS, *_LIMITS])
    if metric not in known:
        raise UsageError(f"--limit knows no metric {metric!r}; {suggest(metric, known)}")
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(number)):
            return Limit(metric, value)
    raise UsageError(f"--limit takes a metric and a plain number, as in accuracy_change=-0.01, not {text!r}")


def _limit(given: list[Limit], max_size: str | None, max_bits: float | None) -> Limit | SizeLimit:
    if len(given) + (max_size is not None) + (max_bits is not None) != 1:
        raise UsageError(
            "give one quality limit (--min-psnr 40, --max-error 0.02, --max-kl 0.05, --min-agreement 0.95 "
            "or --limit wer_change=0.02) or one size (--max-size 18GB or --max-bits 4.25)"
        )
    if max_size is not None:
        return SizeLimit("disk_bytes", parse_size(max_size))
    if max_bits is not None:
        if not 0 < max_bits <= MAX_BITS:
            raise UsageError(f"--max-bits must lie between 0 and {MAX_BITS}, not at {max_bits:g}")
        return SizeLimit("bits_per_weight", max_bits)
    (limit,) = given
    flag, low, high = _LIMITS.get(limit.metric, ("--limit", -math.inf, math.inf))
    if not low < limit.value < high:
        raise UsageError(f"{flag} must lie between {low:g} and {high:g}, not at {limit.value:g}")
    return limit
