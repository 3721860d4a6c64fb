"""The `qplug` command. Its process imports no torch and no plugin: workers do that."""

import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from qplug.cli import backends, bench, bench_bsr, bench_matvec, quantize, report, run, tune
from qplug.errors import QplugError, UsageError, one_line


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """A fault that the user can mend is one line on standard error, with no traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = typer.main.get_command(_app()).main(arguments or ["--help"], "qplug", standalone_mode=False)
    except typer.TyperException as error:
        status = _refuse(" ".join(error.format_message().split()), 2)
    except QplugError as error:
        status = _refuse(one_line(error), 2 if isinstance(error, UsageError) else 1)
    sys.exit(status or 0)


def _refuse(message: str, status: int) -> int:
    print(f"qplug: {message}", file=sys.stderr)
    return status


def _group(help: str) -> typer.Typer:
    # Plain help, because importing rich would double the time that it takes.
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    return typer.Typer(help=help, add_completion=False, rich_markup_mode=None, context_settings=settings)


def _show_version(wanted: bool) -> None:
    if wanted:
        from qplug.measure.environment import describe_software

        print(f"qplug {describe_software()['qplug']}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Holds the flags that come before a command."""


def _app() -> typer.Typer:
    benchmarks = _group("Compare variants over a grid of single layers.")
    benchmarks.command("linear")(bench.bench_linear)
    benchmarks.command("bsr")(bench_bsr.bench_bsr)
    benchmarks.command("matvec")(bench_matvec.bench_matvec)

    app = _group("Find out which compression to ship for your model on this machine, and get the model.")
    app.callback()(_options)
    for command in (run.run, backends.backends, quantize.quantize, tune.tune, report.report):
        app.command()(command)
    app.add_typer(benchmarks, name="bench")
    return app
