"""Reports as a table, Markdown, CSV, JSON and HTML. Nothing here imports torch."""

from qplug.report.output import render, write_reports
from qplug.report.store import read_report

__all__ = ["read_report", "render", "write_reports"]
