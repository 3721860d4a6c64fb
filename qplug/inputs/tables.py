"""Reads the rows of Parquet files and data sets as they are needed, each with its place for messages."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from qplug.errors import UsageError, one_line

Rows = Iterator[tuple[str, Any]]

ROWS_AT_ONCE = 16
_PARQUET_BUFFER = 2**20
# pandas stores its index under such a name, unless that counts from zero.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(path: Path) -> Rows:
    parquet = import_extra("pyarrow.parquet", path)
    try:
        # Without a buffer, a whole group of rows is read at once, and one group may be the whole file.
        with parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER, pre_buffer=False) as file:
            yield from arrow_rows(file.iter_batches(ROWS_AT_ONCE, use_threads=False), path)
    except (OSError, ValueError, NotImplementedError) as error:
        raise UsageError(f"cannot read {path} as Parquet: {one_line(error)}") from error


def arrow_rows(batches: Iterable[Any], name: object) -> Rows:
    rows = (_without_nulls(row) for batch in batches for row in _records(batch, name))
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def import_extra(module: str, name: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"reading {name} needs {module}; pip install 'qplug-quant[data]'") from error


def _records(batch: Any, name: object) -> Iterator[dict[str, Any]]:
    is_temporal = import_extra("pyarrow.types", name).is_temporal
    if len(set(batch.column_names)) < batch.num_columns:
        raise UsageError(f"{name}: two columns have one name; give each its own")
    columns = {
        # Dates are no text, and Python cannot hold all of Arrow's.
        key: [None] * len(column) if is_temporal(column.type) else column.to_pylist()
        for key, column in zip(batch.column_names, batch.columns, strict=True)
        if not _UNNAMED_INDEX.fullmatch(key)
    }
    return (dict(zip(columns, map(_cell, row), strict=True)) for row in zip(*columns.values(), strict=True))


def _cell(value: Any) -> Any:
    """Hive and Impala store texts as plain bytes, and pandas has NaN for a blank."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return None if isinstance(value, float) and math.isnan(value) else value


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """Arrow gives each object the keys of all. Rows and turns keep them, since there a null is a blank."""
    if isinstance(value, list):
        return [_without_nulls(each, depth) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_nulls(each, depth + 1) for key, each in value.items() if depth < 2 or each is not None
    }
