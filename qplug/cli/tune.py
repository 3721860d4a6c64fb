"""`qplug tune`."""

from pathlib import Path
from typing import Annotated

import typer

from qplug.cli import flags
from qplug.cli.session import session
from qplug.compress.saved.folder import check_destination
from qplug.compress.tune.goal import ClockName, Goal, Limit, LimitMetric, Objective
from qplug.compress.tune.job import run_search
from qplug.errors import CheckpointError, UsageError
from qplug.inputs.files import check_data_paths
from qplug.records import Settings
from qplug.run.checks import check_layer_variants
from qplug.run.jobs import ModelSpec
from qplug.variants import parse_variants

# The range that each limit must lie inside. Equal outputs have a PSNR of 100.
_LIMITS: dict[LimitMetric, tuple[str, float, float]] = {
    "psnr_db": ("--min-psnr", 0, 100),
    "rel_error": ("--max-error", 1e-12, 1e3),
    "kl": ("--max-kl", 1e-12, 1e3),
}


def tune(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the model, recipe and report.")],
    backends: flags.Backends = flags.DEFAULT_BACKENDS,
    model: flags.Model = None,
    min_psnr: Annotated[float | None, typer.Option(metavar="DB", help="The least psnr_db.")] = None,
    max_error: Annotated[float | None, typer.Option(metavar="SHARE", help="The most rel_error.")] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="NATS", help="The most kl; needs --data.")] = None,
    objective: Annotated[
        Objective, typer.Option(help="What to make as small as the limit allows.")
    ] = "latency",
    clock: Annotated[
        ClockName | None, typer.Option(help="Which latency. By default device time where there is any.")
    ] = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    seq_len: flags.SeqLen = None,
    seed: flags.Seed = 0,
    data: flags.Data = None,
    samples: flags.Samples = None,
    calibration: flags.Calibration = None,
    calibration_samples: flags.CalibrationSamples = None,
    steps: flags.Steps = None,
    prompt: flags.Prompt = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    repeats: flags.Repeats = None,
    timeout: flags.Timeout = flags.TIMEOUT,
    format: flags.Format = "table",
) -> None:
    """Choose a backend for each layer within a quality limit, and save the model."""
    goal = Goal(_limit({"psnr_db": min_psnr, "rel_error": max_error, "kl": max_kl}), objective, clock)
    if clock is not None and objective == "size":
        raise UsageError("--clock concerns only --objective latency; leave it out")
    settings = Settings(
        batch=batch,
        seq_len=seq_len,
        seed=seed,
        data=data,
        samples=samples,
        calibration=calibration,
        calibration_samples=calibration_samples,
        steps=steps,
        prompt=prompt,
        trust_remote_code=trust_remote_code,
        out=str(out),
    )
    check_data_paths(settings)
    variants = [variant.text for variant in parse_variants(backends)]
    try:
        check_destination(out)
    except CheckpointError as error:
        raise UsageError(str(error)) from error
    with session("run", timeout, format, out) as (crew, ledger):
        candidates = [check_layer_variants(crew, variant, [variant], "tune") for variant in variants]
        run_search(crew, ledger, ModelSpec(model, device, dtype, settings), candidates, goal, repeats, out)


def _limit(values: dict[LimitMetric, float | None]) -> Limit:
    given = [Limit(metric, value) for metric, value in values.items() if value is not None]
    if len(given) != 1:
        raise UsageError("give one quality limit: --min-psnr 40, --max-error 0.02 or --max-kl 0.05, say")
    (limit,) = given
    flag, low, high = _LIMITS[limit.metric]
    if not low < limit.value < high:
        raise UsageError(f"{flag} must lie between {low:g} and {high:g}, not at {limit.value:g}")
    return limit
