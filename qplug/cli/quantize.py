"""`qplug quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from qplug.cli import flags
from qplug.cli.session import session
from qplug.compress.saved.folder import check_destination
from qplug.errors import CheckpointError, UsageError
from qplug.inputs.files import check_data_paths
from qplug.records import Settings
from qplug.run.checks import check_recipe, check_variant
from qplug.run.inspection import Candidate
from qplug.run.jobs import ModelSpec
from qplug.run.runner import Runner


def quantize(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the compressed model.")],
    backend: Annotated[
        str | None, typer.Option(metavar="VARIANT", help="One variant: backend[:option=value]...")
    ] = None,
    model: flags.Model = None,
    recipe: flags.Recipe = None,
    device: flags.Device = None,
    offload: Annotated[
        bool, typer.Option("--offload", help="Keep the model on the CPU, and move one block at a time.")
    ] = False,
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
    timeout: flags.Timeout = flags.TIMEOUT,
    format: flags.Format = "table",
) -> None:
    """Compress one model and save it."""
    if (backend is None) == (recipe is None):
        raise UsageError("give either --backend, such as --backend dense, or --recipe")
    if backend is not None and "," in backend:
        raise UsageError(f"--backend takes one variant, not {backend!r}; qplug run compares several")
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
    )
    check_data_paths(settings)
    flags.check_writable(out)
    with session("run", timeout, format, None) as (crew, ledger):
        candidate = check_recipe(crew, recipe) if recipe is not None else check_variant(crew, str(backend))
        _check_destination(candidate, out)
        Runner(crew, ledger).quantize(ModelSpec(model, device, dtype, settings), candidate, out, offload)


def _check_destination(candidate: Candidate, out: Path) -> None:
    if not candidate.needs_model:
        raise UsageError(f"{candidate.name} measures a file as it is and writes nothing; use qplug run")
    if candidate.exports and out.is_dir() and any(out.iterdir()):
        raise UsageError(f"{out} is not empty, and an export overwrites nothing; give a new folder")
    try:
        check_destination(out)
    except CheckpointError as error:
        raise UsageError(str(error)) from error
