"""What surrounds every command that measures: workers, progress, the printed report and the exit status."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from qplug.cli.device_flags import DeviceChoice
from qplug.cli.flags import check_writable
from qplug.cli.pools import open_pools
from qplug.cli.progress import say, show_progress
from qplug.errors import UsageError
from qplug.report.output import Format, render
from qplug.results import BASELINE, Report, ReportKind
from qplug.run.report_builder import ReportBuilder
from qplug.workers.dispatcher import Dispatcher

INTERRUPTED = 130
_ONE_POOL = DeviceChoice()


@contextlib.contextmanager
def session(
    kind: ReportKind,
    timeout: float,
    format: Format,
    out: Path | None,
    devices: DeviceChoice = _ONE_POOL,
    *,
    wins_only: bool = False,
    wide: bool = False,
) -> Iterator[tuple[Dispatcher, ReportBuilder]]:
    """However the body ends, the rows that were finished are printed and no worker is left."""
    if out is not None:
        check_writable(out)
    builder = ReportBuilder(kind, out)
    status = None

    def warn(warning: str) -> None:
        say(warning)
        builder.warn(warning)

    try:
        with show_progress() as progress, open_pools(devices, timeout, out, progress, warn) as workers:
            yield workers, builder
    except KeyboardInterrupt:
        builder.warn("interrupted: only the rows that were finished are here")
        status = INTERRUPTED
    except OSError as error:
        raise UsageError(f"cannot use {error.filename or 'a file'}: {error.strerror}") from error
    finally:
        report = builder.report()
        if report.results:
            sys.stdout.write(render(report, format, wins_only=wins_only, wide=wide))
    builder.write()
    raise typer.Exit(status or exit_status(report))


def exit_status(report: Report) -> int:
    """0 if nothing failed and some variant ran. A baseline on its own counts as one."""
    variants = [result for result in report.results if result.variant != BASELINE] or report.results
    failed = any(result.status == "failed" for result in report.results)
    return 1 if failed or not any(result.status == "ok" for result in variants) else 0
