"""Typed access to parsed JSON, with errors that say where in the document a value is wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Field:
    """A JSON value and its place, such as `results[2].status`. Accessors raise `ValueError`."""

    value: Any
    place: str

    def __getitem__(self, key: str) -> Field:
        field = self.get(key, None)
        if field.value is None:
            raise ValueError(f"{field.place} is missing")
        return field

    def get(self, key: str, default: Any) -> Field:
        self._require(isinstance(self.value, dict), "an object")
        value = self.value.get(key)
        return Field(default if value is None else value, f"{self.place}.{key}" if self.place else key)

    def optional(self, key: str, decode: Callable[[Field], T]) -> T | None:
        field = self.get(key, None)
        return None if field.value is None else decode(field)

    def items(self) -> list[tuple[str, Field]]:
        self._require(isinstance(self.value, dict), "an object")
        return [(key, self.get(key, None)) for key in self.value]

    def elements(self) -> list[Field]:
        self._require(isinstance(self.value, list), "a list")
        return [Field(value, f"{self.place}[{index}]") for index, value in enumerate(self.value)]

    def text(self) -> str:
        self._require(isinstance(self.value, str), "a string")
        return str(self.value)

    def texts(self) -> tuple[str, ...]:
        return tuple(element.text() for element in self.elements())

    def choice(self, choices: Sequence[T]) -> T:
        self._require(self.value in choices, f"one of {', '.join(map(str, choices))}")
        return choices[choices.index(self.value)]

    def flag(self) -> bool:
        self._require(isinstance(self.value, bool), "true or false")
        return bool(self.value)

    def count(self) -> int:
        self._require(type(self.value) is int and self.number() >= 0, "a whole number")
        return int(self.value)

    def number(self) -> float:
        # A comparison, unlike math.isfinite, also copes with integers too large for a float.
        self._require(
            type(self.value) in (int, float) and abs(self.value) <= sys.float_info.max, "a finite number"
        )
        number: float = self.value
        return number

    def _require(self, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{self.place or 'the top level'} must be {expected}")
