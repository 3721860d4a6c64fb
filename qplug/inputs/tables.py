"""Reads the rows of CSV, TSV and Parquet files as they are needed, each with its place for messages."""

from __future__ import annotations

import csv
import importlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from qplug.errors import UsageError, one_line
from qplug.inputs.text_files import MAX_CHARACTERS, read_lines

Rows = Iterator[tuple[str, Any]]

ROWS_AT_ONCE = 16
_PARQUET_BUFFER = 2**20
_SNIFFED_CHARACTERS = 2**10
_QUOTING = "put a cell that holds a separator or a quote in quotes, and double the quotes inside it"


def read_csv(path: Path) -> Rows:
    """The first row that is not blank names the columns. Cells stay text: "NA" and "007" are not parsed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    reader = csv.reader(read_lines(path), strict=True, **_dialect(path))
    header: list[str] = []
    start = 1
    try:
        for row in reader:
            place, start = f"{path}, line {start}", reader.line_num + 1
            # Excel's "sep=;" has told the separator, and is no header.
            if reader.line_num == 1 and "".join(row).strip() == "sep=":
                continue
            # Files that were joined together repeat their header.
            if row == header or not "".join(row).strip():
                continue
            if not header:
                header, names = row, _column_names(row, place)
            elif "".join(row[len(names) :]).strip():
                raise UsageError(f"{place}: {len(row)} cells under {len(names)} columns; {_QUOTING}")
            else:
                yield place, dict(itertools.zip_longest(names, row[: len(names)]))
    except csv.Error as error:
        raise UsageError(f"{path}, line {start}: not a valid row ({error}); {_QUOTING}") from error


def read_parquet(path: Path) -> Rows:
    parquet = import_extra("pyarrow.parquet", path)
    try:
        # Without a buffer, a whole group of rows is read at once, and one group may be the whole file.
        with parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER, pre_buffer=False) as file:
            yield from arrow_rows(file.iter_batches(ROWS_AT_ONCE, use_threads=False), path)
    except (OSError, ValueError, NotImplementedError) as error:
        raise UsageError(f"cannot read {path} as Parquet: {one_line(error)}") from error


def arrow_rows(batches: Iterable[Any], name: object) -> Rows:
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def import_extra(module: str, name: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"reading {name} needs {module}; pip install 'qplug-quant[data]'") from error


def _dialect(path: Path) -> dict[str, Any]:
    """From the header alone, since prose is full of commas and semicolons."""
    header = next(filter(str.strip, read_lines(path)), "")
    try:
        dialect = csv.Sniffer().sniff(header[:_SNIFFED_CHARACTERS], ",;\t|")
    except csv.Error:
        # One column. No text file holds this character, so nothing splits a row.
        return {"delimiter": "\0"}
    return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}


def _column_names(header: list[str], place: str) -> list[str]:
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise UsageError(f"{place}: two columns have one name; the first row must name each differently")
    return names
