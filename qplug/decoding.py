"""Turns parsed JSON into qplug's dataclasses, with errors that say where a value is wrong."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError

Record = TypeVar("Record")

_FAULTS = {
    "missing": "is missing",
    "string_type": "must be a string",
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
    **dict.fromkeys(("int_type", "greater_than_equal"), "must be a whole number"),
    **dict.fromkeys(("list_type", "tuple_type"), "must be a list"),
    **dict.fromkeys(("dict_type", "dataclass_type"), "must be an object"),
}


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
