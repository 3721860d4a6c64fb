"""Reads the right answers of rows as a model's classes, or as numbers. This imports no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from qplug.errors import UsageError
from qplug.inputs.rows import TextRow

# The test splits of many data sets have this in the place of a label.
_WITHHELD = -1
_TRUTHS = {"false": 0, "true": 1}
_NAMES_SHOWN = 6


def class_indices(rows: Sequence[TextRow], names: Mapping[int, str]) -> list[int | None]:
    """Return each row's class, which it gives by its index or its name, or `None` if it gives none."""
    by_name = {_plain(name): index for index, name in names.items()}
    named = [by_name.get(_plain(row.answer)) if isinstance(row.answer, str) else None for row in rows]
    indexed = [_index(row.answer, len(names)) for row in rows]
    given = [place for place, row in enumerate(rows) if row.answer is not None]
    # Classes may be named by digits. A file writes all its labels in one way, which usually settles it.
    whole = [way for way in (named, indexed) if all(way[place] is not None for place in given)]
    classes = whole[0] if whole else [a if a is not None else b for a, b in zip(named, indexed, strict=True)]
    for place in given:
        row = rows[place]
        if classes[place] is None:
            listed = ", ".join(map(repr, list(names.values())[:_NAMES_SHOWN]))
            raise UsageError(
                f"{row.place}: the model has no label {row.answer!r:.40}; give an index from 0 to "
                f"{len(names) - 1}, or {'a name such as' if len(names) > _NAMES_SHOWN else 'one of'} {listed}"
            )
        if len(whole) != 1 and None not in (named[place], indexed[place]) and named[place] != indexed[place]:
            raise UsageError(
                f"{row.place}: the label {row.answer!r} is the index of one class and the name of another; "
                "give indices as numbers, in JSON lines"
            )
    return [None if index == _WITHHELD else index for index in classes]


def scores(rows: Sequence[TextRow]) -> list[float | None]:
    """Return each row's number, or `None` if it gives none."""
    numbers = [_number(row.answer) for row in rows]
    for row, number in zip(rows, numbers, strict=True):
        if number is None and row.answer is not None:
            raise UsageError(
                f"{row.place}: its {row.answer_column!r} must be a number, not {row.answer!r:.40}"
            )
    return numbers


def _plain(name: str) -> str:
    return " ".join(str(name).replace("_", " ").casefold().split())


def _index(answer: Any, classes: int) -> int | None:
    number = _number(answer)
    if number is None and classes == len(_TRUTHS):
        return _TRUTHS.get(_plain(answer))
    return int(number) if number is not None and number in range(_WITHHELD, classes) else None


def _number(answer: Any) -> float | None:
    """A comma is a decimal one, since neither a score nor an index has thousands."""
    try:
        number = float(
            answer.replace(",", ".").replace("\N{MINUS SIGN}", "-") if isinstance(answer, str) else answer
        )
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
