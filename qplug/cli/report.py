"""`qplug report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from qplug.cli import flags
from qplug.errors import UsageError, printable
from qplug.report import read_report, render, write_reports


def report(
    first: Annotated[Path, typer.Argument(metavar="A.json", help="A report.json, or its folder.")],
    second: Annotated[
        Path | None, typer.Argument(metavar="[B.json]", help="A later report to compare with the first.")
    ] = None,
    fail_if_slower: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with 1 if a row of B is this much slower, or is lost."),
    ] = None,
    wins_only: Annotated[
        bool, typer.Option("--wins-only", help="Show only the cases of a grid that the last variant wins.")
    ] = False,
    format: flags.Format = "table",
    wide: flags.Wide = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder for the report in every format.")
    ] = None,
) -> None:
    """Render a stored report again, or show what changed between two."""
    # Imported here, so that `qplug --help` does not wait for tabulate.
    from qplug.report.changes import compare_reports, render_comparison

    if second is None:
        if fail_if_slower is not None:
            raise UsageError("--fail-if-slower needs two reports: the reference, and then the new one")
        stored = read_report(first)
        if wins_only and stored.kind == "run":
            raise UsageError("--wins-only picks among the cases of qplug bench; leave it out for this report")
        if out is not None:
            flags.check_writable(out)
            write_reports(stored, out, images=(first if first.is_dir() else first.parent) / "images")
        sys.stdout.write(render(stored, format, wins_only=wins_only, wide=wide))
        return
    if out is not None or wins_only:
        raise UsageError("--out and --wins-only take one report; a comparison goes to standard output")
    if fail_if_slower is not None and not fail_if_slower >= 0:
        raise UsageError(f"--fail-if-slower takes a percentage of 0 or more, not {fail_if_slower:g}")
    comparison = compare_reports(read_report(first), read_report(second), fail_if_slower=fail_if_slower)
    sys.stdout.write(render_comparison(comparison, format))
    if format == "csv":
        # CSV has a place for figures only.
        for line in (*comparison.events, *comparison.warnings, *comparison.failures):
            print(f"qplug: {printable(line)}", file=sys.stderr)
    raise typer.Exit(1 if comparison.failures else 0)
