"""`qplug backends` lists the installed backends, each of which describes itself in a worker."""

import dataclasses
import json
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from tabulate import tabulate

from qplug.cli import WORKER_PROGRAM, flags
from qplug.errors import PluginError, printable
from qplug.registry import BACKENDS, backend_aliases, find_entry_point, package_of, plugin_names
from qplug.report.markdown import escape
from qplug.report.spreadsheet import csv_text
from qplug.run.inspection import BackendFacts, DescribeBackend
from qplug.variants.options import CoreOptions, OptionHelp, describe_options
from qplug.workers.events import Failure
from qplug.workers.pool import WorkerPool

_WIDTH = 120
_COLUMNS = ("name", "package", "version", "status", "summary", "options")


def backends(timeout: flags.Timeout = 30, format: flags.Format = "table") -> None:
    """List the backends, with their options and what each lacks here."""
    with WorkerPool(WORKER_PROGRAM, timeout, None, lambda name, event: None) as pool:
        entries = [_describe(pool, name) for name in plugin_names(BACKENDS)]
    if format == "json":
        print(json.dumps(entries, indent=1, default=dataclasses.asdict))
    elif format == "table":
        print("\n".join(_listing(entries)))
    else:
        print(_one_row_each(entries, format), end="")


def _describe(pool: WorkerPool, name: str) -> dict[str, Any]:
    entry = dict.fromkeys(_COLUMNS, "") | {"name": name, "options": ()}
    try:
        package, version = package_of(find_entry_point(BACKENDS, name))
    except PluginError as error:
        return entry | {"status": f"broken: {error}"}
    entry |= {"package": package, "version": version}
    facts = pool.ask(DescribeBackend(name))
    if isinstance(facts, Failure):
        return entry | {"status": f"broken: {facts.reason}"}
    assert isinstance(facts, BackendFacts)
    return entry | {"status": facts.missing or "ready", "summary": facts.summary, "options": facts.options}


def _one_row_each(entries: Iterable[dict[str, Any]], format: str) -> str:
    rows = [[_flat(entry[column]) for column in _COLUMNS] for entry in entries]
    if format == "csv":
        return csv_text([_COLUMNS, *rows])
    return tabulate([map(escape, row) for row in rows], _COLUMNS, "pipe", disable_numparse=True) + "\n"


def _flat(value: str | tuple[OptionHelp, ...]) -> str:
    return value if isinstance(value, str) else " ".join(f"{each.name}={each.default}" for each in value)


def _listing(entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    for entry in entries:
        yield from _wrapped(printable("{name} ({package} {version}): {status}".format(**entry)), 0)
        yield from _wrapped(printable(entry["summary"]), 2)
        yield from _option_lines(entry["options"])
        yield ""
    others = (f"{alias} means {name}" for alias, name in sorted(backend_aliases().items()))
    yield f"Other names: {', '.join(others) or 'none'}."
    yield "Every backend that replaces layers also takes:"
    yield from _option_lines(describe_options(CoreOptions))


def _option_lines(options: Iterable[OptionHelp]) -> Iterator[str]:
    for option in options:
        choices = f"({'|'.join(option.choices)}) " if len(option.choices) > 1 else ""
        yield from _wrapped(f"{f'{option.name}={option.default}':<22} {choices}{option.help}", 4, 23)


def _wrapped(text: str, indent: int, hanging: int = 2) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=" " * indent, subsequent_indent=" " * (indent + hanging)
    )
