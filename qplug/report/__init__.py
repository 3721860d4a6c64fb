"""Reports as a table, Markdown, CSV, JSON and HTML. Nothing here imports torch."""

from qplug.report.output import FORMATS, Format, render, write_reports
from qplug.report.store import read_report

__all__ = ["FORMATS", "Format", "read_report", "render", "write_reports"]
