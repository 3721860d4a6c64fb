"""The sets of flags that several commands take whole."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from qplug.cli import flags
from qplug.errors import UsageError
from qplug.inputs.files import check_data_paths
from qplug.records import Settings
from qplug.results import Case
from qplug.run.jobs import ModelSpec

_MODEL_HELP = (
    "unet (the default on CUDA), unet-small (on the CPU), llama-8b, qwen3-30b-a3b, flux, vit-large, "
    "org/name, a folder, file.safetensors or file.py:function."
)


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[str | None, Option(metavar="REF", help=_MODEL_HELP)] = None
    device: flags.Device = None
    dtype: flags.Dtype = None
    batch: Annotated[
        str | None,
        Option(metavar="N", help="The batch size of the timed call. run takes several, as in 1,32."),
    ] = None
    seq_len: Annotated[
        str | None, Option(metavar="N", help="Tokens in each sequence. run takes several, as in 128,2048.")
    ] = None
    seed: flags.Seed = 0
    data: Annotated[
        str | None, Option(metavar="PATH", help="Evaluation text, chats, a table, a folder or a data set.")
    ] = None
    samples: Annotated[int | None, flags.count("How many samples to evaluate on.")] = None
    calibration: Annotated[
        str | None, Option(metavar="PATH", help="Calibration data, in the same forms as --data.")
    ] = None
    calibration_samples: Annotated[int | None, flags.count("How many samples to calibrate on.")] = None
    column: Annotated[
        str | None, Option(metavar="NAME,...", help="The columns to read of --data and --calibration.")
    ] = None
    steps: Annotated[int | None, flags.count("Sampling steps of a diffusion pipeline.")] = None
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="What a pipeline draws, or a language model answers.")
    ] = None
    height: Annotated[int | None, flags.count("The height in pixels of what a diffusion model draws.")] = None
    width: Annotated[int | None, flags.count("The width in pixels of what a diffusion model draws.")] = None
    frames: Annotated[int | None, flags.count("The frames of a video.")] = None
    components: Annotated[
        str | None,
        Option(metavar="NAMES", help="A pipeline's models to compress, joined by commas; else its denoiser."),
    ] = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with a hub model.")
    ] = False

    def spec(self, out: Path | None = None) -> ModelSpec:
        """For a command that takes one shape. Raises `UsageError` if a data file is missing."""
        model, shapes = self.spec_and_shapes(out)
        if shapes:
            raise UsageError("only qplug run takes several values of --batch or --seq-len; give one of each")
        return model

    def spec_and_shapes(self, out: Path | None) -> tuple[ModelSpec, list[Case]]:
        """The model at its first shape. If there are several, also each one's values of what varies."""
        given = asdict(self)
        sizes = {
            name: flags.whole_numbers(flag, given[name])
            for name, flag in (("batch", "--batch"), ("seq_len", "--seq-len"))
            if given[name] is not None
        }
        given |= {name: values[0] for name, values in sizes.items()}
        varied = {name: values for name, values in sizes.items() if len(values) > 1}
        shapes: list[Case] = [
            dict(zip(varied, each, strict=True)) for each in itertools.product(*varied.values())
        ]
        ref, device, dtype = (given.pop(name) for name in ("model", "device", "dtype"))
        settings = Settings(**given, out=None if out is None else str(out))
        check_data_paths(settings)
        return ModelSpec(ref, device, dtype, settings), shapes if varied else []


@dataclass(frozen=True)
class GridFlags:
    device: flags.Device = None
    dtype: flags.Dtype = None
    seed: flags.Seed = 0
    repeats: flags.Repeats = None
    timeout: flags.Timeout = flags.TIMEOUT
    format: flags.Format = "table"
    out: flags.Out = None


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each dataclass among a command's parameters as a flag for each of its fields."""
    own = inspect.signature(command).parameters
    kinds: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    groups = {name: inspect.signature(kind).parameters for name, kind in kinds.items()}

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, fields in groups.items():
            values[name] = own[name].annotation(
                **{field: values.pop(field) for field in fields.keys() & values.keys()}
            )
        command(**values)

    flat = [flag for name in own for flag in groups.get(name, {name: own[name]}).values()]
    vars(gather)["__signature__"] = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flat])
    gather.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return gather
