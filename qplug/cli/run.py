"""`qplug run`."""

from typing import Annotated

import typer

from qplug.cli import flags
from qplug.cli.session import session
from qplug.compress.saved.folder import is_saved
from qplug.inputs.files import check_data_paths
from qplug.records import Settings
from qplug.run.checks import check_recipe, check_variant
from qplug.run.jobs import ModelSpec
from qplug.run.runner import Runner
from qplug.variants import parse_variants


def run(
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="VARIANTS",
            help=f"Each backend[:option=value]..., joined by commas. By default {flags.DEFAULT_BACKENDS}.",
        ),
    ] = None,
    model: flags.Model = None,
    recipe: flags.Recipe = None,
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
    reload: Annotated[
        bool, typer.Option(help="Save and reload each model, for its size on disk and its load time.")
    ] = True,
    timeout: flags.Timeout = flags.TIMEOUT,
    format: flags.Format = "table",
    out: flags.Out = None,
) -> None:
    """Compare variants of one model with its uncompressed baseline."""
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
        out=None if out is None else str(out),
    )
    check_data_paths(settings)
    # A saved model is compressed already, and is measured as it is.
    if backends is None and recipe is None and not (model and is_saved(model)):
        backends = flags.DEFAULT_BACKENDS
    variants = [] if backends is None else parse_variants(backends)
    with session("run", timeout, format, out) as (crew, ledger):
        candidates = [check_variant(crew, variant.text) for variant in variants]
        if recipe is not None:
            candidates.append(check_recipe(crew, recipe))
        Runner(crew, ledger).compare(ModelSpec(model, device, dtype, settings), candidates, repeats, reload)
