"""The flags that several commands share, and their checks."""

import math
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from qplug.checkpoint.folder import check_destination
from qplug.errors import CheckpointError, UsageError, suggest
from qplug.report.output import FORMATS
from qplug.report.output import Format as FormatName

TIMEOUT = 3600.0
# A limit throws away what a variant has done, and a large model can take hours to compress or to score.
NO_LIMIT = math.inf
DEFAULT_BACKENDS = "sparse,dense,bnb"

_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float32", "fp32"), "float32"),
    **dict.fromkeys(("float16", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


def _dtype(text: str) -> str:
    if text.lower() not in _DTYPES:
        raise typer.BadParameter(f"{text!r} is unknown; {suggest(text, _DTYPES)}")
    return _DTYPES[text.lower()]


def _format(text: str) -> str:
    if text not in FORMATS:
        raise typer.BadParameter(f"{text!r} is unknown; {suggest(text, FORMATS)}")
    return text


def _seconds(seconds: float) -> float:
    if math.isnan(seconds) or seconds <= 0:
        raise UsageError(f"--timeout must be more than 0 seconds, not {seconds:g}")
    return seconds


def count(help: str) -> Any:
    return typer.Option(min=1, metavar="N", help=help)


Backends = Annotated[
    str, typer.Option(metavar="VARIANTS", help="Variants, each backend[:option=value]..., joined by commas.")
]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. By default cuda if there is one.")
]
Dtype = Annotated[
    str | None,
    typer.Option(
        parser=_dtype,
        metavar="NAME",
        help="auto (the model's own), float16, bfloat16 or float32. By default auto; float32 to time a CPU.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Seeds weights and inputs.")]
Recipe = Annotated[
    str | None, typer.Option(metavar="FILE", help="A variant for each layer, as qplug tune writes it.")
]
Repeats = Annotated[int | None, count("Timings to take. By default as many as the machine's noise needs.")]
Timeout = Annotated[float, typer.Option(callback=_seconds, metavar="SECONDS", help="For each variant.")]
Format = Annotated[
    FormatName, typer.Option(parser=_format, metavar="|".join(FORMATS), help="The form of the report.")
]
Wide = Annotated[
    bool, typer.Option("--wide", help="Print every column and note, and not only those that decide.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A folder for the report in every format, and the logs.")
]


def whole_numbers(flag: str, text: str) -> tuple[int, ...]:
    """Positive numbers joined by commas, without repeats."""
    pieces = [piece.strip() for piece in text.split(",")]
    if not all(map(_is_positive, pieces)):
        raise UsageError(f"{flag} takes whole numbers above 0, joined by commas, not {text!r}")
    return tuple(dict.fromkeys(map(int, pieces)))


def shape(flag: str, text: str) -> tuple[int, int]:
    """Two positive numbers joined by an x."""
    first, _, second = (piece.strip() for piece in text.lower().partition("x"))
    if not (_is_positive(first) and _is_positive(second)):
        raise UsageError(f"{flag} takes shapes such as 3072x12288, not {text!r}")
    return int(first), int(second)


def check_writable(out: Path) -> None:
    """Find out by trying. The folder itself is made only when there is something to put in it."""
    try:
        existing = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UsageError(f"--out: cannot write to {out}: {error.strerror}; choose another folder") from error


def _is_positive(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def check_model_folder(out: Path) -> None:
    try:
        check_destination(out)
    except CheckpointError as error:
        raise UsageError(str(error)) from error
