"""`qplug tune`."""

from pathlib import Path
from typing import Annotated

import typer

from qplug.cli import flags
from qplug.cli.device_flags import DeviceFlags
from qplug.cli.flag_groups import ModelFlags, with_flag_groups
from qplug.cli.session import session
from qplug.errors import UsageError
from qplug.run.checks import check_layer_variants
from qplug.tune.goal import ClockName, Goal, Limit, LimitMetric, Objective
from qplug.tune.scheduler import run_search
from qplug.variants.syntax import parse_variants

# The range that each limit must lie inside. Equal outputs have a PSNR of 100.
_LIMITS: dict[LimitMetric, tuple[str, float, float]] = {
    "psnr_db": ("--min-psnr", 0, 100),
    "rel_error": ("--max-error", 1e-12, 1e3),
    "kl": ("--max-kl", 1e-12, 1e3),
    "top1_agreement": ("--min-agreement", 0, 1),
}


@with_flag_groups
def tune(
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the model, recipe and report.")],
    backends: flags.Backends = flags.DEFAULT_BACKENDS,
    subject: ModelFlags,
    spread: DeviceFlags,
    min_psnr: Annotated[float | None, typer.Option(metavar="DB", help="The least psnr_db.")] = None,
    max_error: Annotated[float | None, typer.Option(metavar="SHARE", help="The most rel_error.")] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="NATS", help="The most kl; needs --data.")] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The least top1_agreement, such as 0.95; needs --data."),
    ] = None,
    objective: Annotated[
        Objective,
        typer.Option(help="What to make as small as the limit allows; decode is a token's time."),
    ] = "latency",
    clock: Annotated[
        ClockName | None, typer.Option(help="Which latency. By default device time where there is any.")
    ] = None,
    repeats: flags.Repeats = None,
    timeout: flags.Timeout = flags.NO_LIMIT,
    format: flags.Format = "table",
    wide: flags.Wide = False,
) -> None:
    """Choose a backend for each layer within a quality limit, and save the model."""
    limit = _limit(
        {"psnr_db": min_psnr, "rel_error": max_error, "kl": max_kl, "top1_agreement": min_agreement}
    )
    goal = Goal(limit, objective, clock)
    if clock is not None and objective != "latency":
        raise UsageError("--clock concerns only --objective latency; leave it out")
    model = subject.spec(out)
    variants = [variant.text for variant in parse_variants(backends)]
    flags.check_model_folder(out)
    with session("run", timeout, format, out, spread.choose(model.device), wide=wide) as (workers, builder):
        candidates = [check_layer_variants(workers, variant, [variant], "tune") for variant in variants]
        run_search(workers, builder, model, candidates, goal, repeats, out)


def _limit(values: dict[LimitMetric, float | None]) -> Limit:
    given = [Limit(metric, value) for metric, value in values.items() if value is not None]
    if len(given) != 1:
        raise UsageError(
            "give one quality limit: --min-psnr 40, --max-error 0.02, --max-kl 0.05 or --min-agreement 0.95"
        )
    (limit,) = given
    flag, low, high = _LIMITS[limit.metric]
    if not low < limit.value < high:
        raise UsageError(f"{flag} must lie between {low:g} and {high:g}, not at {limit.value:g}")
    return limit
