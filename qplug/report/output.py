"""A report in the format asked for, and the files of `--out`.

The writers are imported on use: with tabulate they would add half again to the time of `qplug --help`.
"""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from qplug.errors import QplugError, UsageError, suggest
from qplug.measure.judge import without_nonfinite
from qplug.report.store import to_json
from qplug.results import Report

Format = Literal["table", "markdown", "csv", "json"]
FORMATS: tuple[Format, ...] = get_args(Format)


def render(report: Report, format: Format = "table", *, wins_only: bool = False, wide: bool = False) -> str:
    """The report as text. `wins_only` keeps the cases of a grid in which the last variant wins.

    A model's table has only the columns that decide, unless `wide`. The other formats always have them all.
    """
    from qplug.report.layout import layouts_of
    from qplug.report.markdown import to_markdown
    from qplug.report.spreadsheet import to_csv
    from qplug.report.terminal import to_text

    if format not in FORMATS:
        raise UsageError(f"unknown format {format!r}; {suggest(format, FORMATS)}")
    report = _finite(report)
    layouts = layouts_of(report)
    if format in ("table", "markdown"):
        write = to_text if format == "table" else to_markdown
        return "\n".join(write(layout.document(wins_only, wide or format != "table")) for layout in layouts)
    if wins_only:
        report = replace(report, results=tuple(row for layout in layouts for row in layout.wins()))
    if format == "csv":
        return to_csv(report)
    answer = [
        replace(advice, device=layout.report.environment.get("device")) if len(layouts) > 1 else advice
        for layout in layouts
        for advice in layout.answer()
    ]
    return to_json(report, answer)


def write_reports(report: Report, folder: str | os.PathLike[str], *, images: Path | None = None) -> None:
    """Write the report in every format. Each file is always whole: the old one, or the new one.

    `images` is where metrics left their pictures, if not in the folder's own `images`.
    """
    from qplug.report.html.page import to_html

    # JSON goes first, since the others can be made again from it.
    write_atomically(Path(folder, "report.json"), render(report, "json"))
    write_atomically(Path(folder, "report.md"), render(report, "markdown"))
    write_atomically(Path(folder, "report.csv"), render(report, "csv"))
    write_atomically(Path(folder, "report.html"), to_html(_finite(report), images or Path(folder, "images")))


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise QplugError(
            f"cannot write {path}: {error.strerror}; free space or choose another --out"
        ) from error


def _finite(report: Report) -> Report:
    return replace(report, results=tuple(map(without_nonfinite, report.results)))
