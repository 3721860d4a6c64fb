"""The `qplug` command. Its process imports no torch and no plugin: workers do that."""

import io
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, NoReturn

import typer

from qplug.errors import QplugError, UsageError, printable

WORKER_PROGRAM = "qplug.cli.worker"
# Each command's function, and its line in the list of commands.
_COMMANDS = {
    "run": ("run:run", "Compare variants of a model."),
    "backends": ("backends:backends", "List the backends and their options."),
    "quantize": ("quantize:quantize", "Compress a model and save it."),
    "tune": ("tune:tune", "Choose a backend for each layer."),
    "report": ("report:report", "Render a stored report, or compare two."),
}
_BENCHMARKS = {
    "linear": ("bench:bench_linear", "Linear layers of many shapes."),
    "bsr": ("bench_bsr:bench_bsr", "Block-sparse layers of rising sparsity."),
    "matvec": ("bench_matvec:bench_matvec", "Matrix-vector products of 3-bit and 4-bit weights."),
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """A fault that the user can mend is one line on standard error, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show some character must not cost the whole report.
        sys.stdout.reconfigure(errors="replace")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments in ([], ["bench"]):
        arguments.append("--help")
    try:
        status = typer.main.get_command(_app(arguments)).main(arguments, "qplug", standalone_mode=False)
    except typer.TyperException as error:
        status = _refuse(error.format_message(), 2)
    except QplugError as error:
        status = _refuse(str(error), 2 if isinstance(error, UsageError) else 1)
    sys.exit(status or 0)


def _refuse(message: str, status: int) -> int:
    print(f"qplug: {printable(message)}", file=sys.stderr)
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


def _app(arguments: Sequence[str]) -> typer.Typer:
    """Only a command that is named is imported, which keeps `--help` quick."""

    def fill(group: typer.Typer, commands: Mapping[str, tuple[str, str]]) -> None:
        for name, (function, summary) in commands.items():
            command = pkgutil.resolve_name(f"qplug.cli.{function}") if name in arguments else lambda: None
            group.command(name, short_help=summary)(command)

    app = _group("Find out which compression to ship for your model on this machine, and get the model.")
    app.callback()(_options)
    fill(app, _COMMANDS)
    benchmarks = _group("Compare variants over a grid of single layers.")
    fill(benchmarks, _BENCHMARKS)
    app.add_typer(benchmarks, name="bench")
    return app
