"""Parses JSON records one at a time, so that a huge file costs the memory of one record."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from qplug.errors import UsageError
from qplug.inputs.text_files import MAX_CHARACTERS, TOO_LONG, read_pieces
from qplug.inputs.turns import is_turn
from qplug.json_format import TOO_DEEP, is_too_deep

# Keeps an endless array of turns from being read whole.
_MAX_TURNS = 1000


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value with its place. An array at the top gives its items, unless they are a chat's turns.

    It goes value by value and not line by line, so indented records and one big array work too.
    """
    scanner = _Scanner(read_pieces(path), path)
    while scanner.has_more():
        is_array = scanner.take("[")
        values = _items(scanner) if is_array else iter([scanner.value()])
        for line, value in values:
            if is_array and is_turn(value):
                value = [value, *(turn for _, turn in itertools.islice(values, _MAX_TURNS - 1))]
            yield f"{path}, line {line}", value


def _items(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    if scanner.take("]"):
        return
    yield scanner.value()
    while scanner.take(","):
        yield scanner.value()
    if not scanner.take("]"):
        scanner.refuse("not valid JSON (Expecting ',' or ']')")


def _advice(text: str, position: int) -> str:
    """Name the fix for what people and Python write at `position` of a text that is nearly JSON."""
    rest = text[position:]
    if rest.startswith("```"):
        return "; remove the code fence around it"
    if rest.startswith(("#", "//", "/*")):
        return "; remove the comment"
    if rest.startswith(("'", "\u201c", "None", "True", "False")):
        return "; write it with json.dumps, which gives straight double quotes, null, true and false"
    if rest.startswith(",") or (rest.startswith(("}", "]")) and text[:position].rstrip()[-1:] in ","):
        return "; remove the comma after the last item"
    return ""


class _Scanner:
    """`_text` is what has been read and not yet parsed. It starts on the line `_line`."""

    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces = pieces
        self._path = path
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._line = 1

    def has_more(self) -> bool:
        """Skips white space."""
        while True:
            self._drop(len(self._text) - len(self._text.lstrip()))
            if self._text or not self._read_more():
                return bool(self._text)

    def take(self, mark: str) -> bool:
        if found := self.has_more() and self._text.startswith(mark):
            self._drop(len(mark))
        return found

    def value(self) -> tuple[int, Any]:
        self.has_more()
        line, (value, end) = self._line, self._parse()
        self._check_length(end)
        if is_too_deep(value):
            self.refuse(f"the record {TOO_DEEP}; keep only its text")
        self._drop(end)
        return line, value

    def refuse(self, fault: str, lines_on: int = 0) -> NoReturn:
        raise UsageError(f"{self._path}, line {self._line + lines_on}: {fault}")

    def _parse(self) -> tuple[Any, int]:
        """The next value and its length. Reads on until the value is whole."""
        while True:
            try:
                return self._decoder.raw_decode(self._text)
            except RecursionError:
                self.refuse(f"the record {TOO_DEEP}; keep only its text")
            except json.JSONDecodeError as error:
                # No string or number spans lines, so more text can mend only a fault on the last line.
                if "\n" not in self._text[error.pos :]:
                    self._check_length(len(self._text))
                    if self._read_more():
                        continue
                self.refuse(f"not valid JSON ({error.msg}){_advice(self._text, error.pos)}", error.lineno - 1)
            except ValueError as error:
                self.refuse(f"not valid JSON ({error})")

    def _check_length(self, length: int) -> None:
        if length > MAX_CHARACTERS:
            self.refuse(f"the record {TOO_LONG}; split it")

    def _read_more(self) -> bool:
        """At least doubles the text, so that a long record is parsed only a few times."""
        parts, added = [self._text], 0
        for piece in self._pieces:
            parts.append(piece)
            if (added := added + len(piece)) > len(self._text):
                break
        self._text = "".join(parts)
        return added > 0

    def _drop(self, count: int) -> None:
        self._line += self._text.count("\n", 0, count)
        self._text = self._text[count:]
