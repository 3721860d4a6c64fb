"""Turns JSON into qplug's dataclasses, within limits and with errors that say where a value is wrong."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError

Record = TypeVar("Record")

# Far beyond any real file. Without them, a wrong one would exhaust the stack or the memory.
MAX_LEVELS = 64
MAX_MEBIBYTES = 128
TOO_DEEP = f"is nested more than {MAX_LEVELS} levels deep, which is the limit"

_FAULTS = {
    "missing": "is missing",
    "string_type": "must be a string",
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
    **dict.fromkeys(("int_type", "greater_than_equal"), "must be a whole number"),
    **dict.fromkeys(("list_type", "tuple_type"), "must be a list"),
    **dict.fromkeys(("dict_type", "dataclass_type"), "must be an object"),
}


class LimitError(ValueError):
    """Its text follows the name of what is too large or too deep."""


def read_json(path: Path, **options: Any) -> Any:
    """Takes the options of `json.loads`. Raises `OSError`, `LimitError`, or another `ValueError`."""
    if path.stat().st_size > MAX_MEBIBYTES * 2**20:
        raise LimitError(f"is larger than {MAX_MEBIBYTES} MiB, which is the limit")
    try:
        # Given bytes, the parser detects UTF-16 and byte-order marks, which PowerShell's `>` writes.
        value = json.loads(path.read_bytes(), **options)
    except RecursionError:
        raise LimitError(TOO_DEEP) from None
    if is_too_deep(value):
        raise LimitError(TOO_DEEP)
    return value


def is_too_deep(value: Any) -> bool:
    """Whether its lists and dictionaries are nested more than `MAX_LEVELS` deep."""
    level = [value]
    for _ in range(MAX_LEVELS + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


def _finite(value: Any) -> Any:
    # A comparison, unlike math.isfinite, also copes with integers too large for a float.
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise ValueError("must be a finite number")
    return value


# Unlike pydantic's own floats, these leave a count of bytes an integer.
Number = Annotated[float, PlainValidator(_finite)]
TextOrNumber = Annotated[str | int | float, PlainValidator(lambda x: x if isinstance(x, str) else _finite(x))]
Count = Annotated[int, Field(strict=True, ge=0)]

_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def encode_record(record: object, exclude: Any = None) -> dict[str, Any]:
    """Its fields as nested dictionaries, without those that have their default."""
    fields: dict[str, Any] = _adapter(type(record)).dump_python(
        record, exclude=exclude, exclude_defaults=True
    )
    return fields


def decode_record(kind: type[Record], value: Any) -> Record:
    """Unknown fields are ignored. Raises `ValueError` with a text such as "results[2].status is missing"."""
    try:
        record: Record = _adapter(kind).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        text = _FAULTS.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        if fault["type"] == "literal_error":
            text = "must be one of " + fault["ctx"]["expected"].replace("'", "").replace(" or ", ", ")
        raise ValueError(f"{place.lstrip('.') or 'the top level'} {text}") from error
    return record
