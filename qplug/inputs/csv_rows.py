"""Reads the rows of a CSV or TSV file as they are needed, each with its place for messages."""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from qplug.errors import UsageError
from qplug.inputs.csv_header import NUMBER, ONE_COLUMN, Header, Recognize, find_header, take_sample
from qplug.inputs.csv_quotes import QuotingSigns
from qplug.inputs.tables import Rows
from qplug.inputs.text_files import MAX_CHARACTERS, Warn, read_lines

_QUOTING = "put a cell that holds a separator or a quote in quotes, and double the quotes inside it"
_FENCE = "```"
_MAX_LINES_AHEAD = 60


def read_csv(path: Path, recognize: Recognize, warn: Warn) -> Rows:
    """Give each row under the header's names. Cells stay text: "NA" and "007" are not parsed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = read_lines(path)
    sample = take_sample(lines)
    try:
        header = find_header(sample, recognize)
    except csv.Error as error:
        raise UsageError(f"{path}: its first rows are not valid ({error}); {_QUOTING}") from error
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    if header is None:
        return
    above = sample[: header.index]
    if any(re.search(r"\w", line) for line in above if not line.startswith(("sep=", _FENCE))):
        warn(f"line {header.index + 1} of {path.name} names the columns, and what is above it was left out")
    ending = [_FENCE] if above and above[0].startswith(_FENCE) else None
    rows = _Splitter(path, itertools.chain(sample[header.index :], lines), header, warn).rows()
    place, cells = next(rows)
    names = _column_names(cells, place)
    for place, row in rows:
        # Files that were joined together repeat their header.
        if row in (cells, ending) or not "".join(row).strip():
            continue
        if "".join(row[len(names) :]).strip():
            raise UsageError(f"{place}: {len(row)} cells under {len(names)} columns; {_QUOTING}")
        yield place, dict(itertools.zip_longest(names, row[: len(names)]))


class _Splitter:
    """Cuts lines into cells by CSV's rules of quoting, but for the lines whose quotes are plainly text."""

    def __init__(self, path: Path, lines: Iterator[str], header: Header, warn: Warn) -> None:
        self._path, self._lines, self._header, self._warn = path, lines, header, warn
        self._put_back: deque[str] = deque()
        self._width, self._has_warned_of_lines = 0, False
        is_one_column = header.separator == ONE_COLUMN
        usual = "\t" if path.suffix.lower() == ".tsv" else ","
        self._signs = QuotingSigns(usual if is_one_column else header.separator, is_one_column)

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        number = self._header.index + 1
        while True:
            place, taken = f"{self._path}, line {number}", list[str]()
            try:
                row = next(self._reader(taken), None)
            except csv.Error as error:
                if not self._is_whole_row(taken):
                    raise UsageError(f"{place}: not a valid row ({error}); {_QUOTING}") from error
                is_bare = True
            else:
                if row is None:
                    return
                is_bare = len(taken) > 1 and self._are_rows(taken, place)
            if is_bare:
                self._warn(f"some quotes in {self._path.name} enclose no cell, and were kept as text")
                self._put_back.extendleft(reversed(taken[1:]))
                row, taken = self._split_plainly(taken[0]), taken[:1]
            assert row is not None
            self._width = self._width or len(row)
            self._signs.note("".join(taken))
            number += len(taken)
            yield place, row

    def _reader(self, taken: list[str]) -> Iterator[list[str]]:
        separator, is_spaced = self._header.separator, self._header.is_spaced
        return csv.reader(self._take(taken), strict=True, delimiter=separator, skipinitialspace=is_spaced)

    def _take(self, taken: list[str]) -> Iterator[str]:
        while line := self._put_back.popleft() if self._put_back else next(self._lines, ""):
            taken.append(line)
            yield line

    def _split_plainly(self, line: str) -> list[str]:
        cells = line.removesuffix("\n").split(self._header.separator)
        return [cell.lstrip(" ") for cell in cells] if self._header.is_spaced else cells

    def _is_whole_row(self, taken: list[str]) -> bool:
        """Whether the first line, which breaks the rules of quoting, is a row by itself."""
        if len(self._split_plainly(taken[0])) != self._width:
            return False
        if self._header.separator == "\t" or taken[0].count('"') % 2 == 0:
            return True
        # A quote is still open, so the next line may be the rest of its cell.
        if len(taken) == 1:
            next(self._take(taken), None)
        return self._are_alike(taken[:2])

    def _are_alike(self, lines: list[str]) -> bool:
        """Whether each line that is not blank would be a whole row, with numbers in the same columns."""
        first, *others = filter(str.strip, lines)
        rows = [self._split_plainly(first)]
        for line in others:
            plain = self._split_plainly(line)
            rows.append(plain if len(plain) == self._width else self._header.rows([line])[0])
        numbers = {tuple(bool(NUMBER.fullmatch(cell)) for cell in row) for row in rows}
        return len(numbers) == 1 and all(len(row) == self._width and row[0].strip() for row in rows)

    def _are_rows(self, lines: list[str], place: str) -> bool:
        """Whether what reads as one cell of several lines is rows, of which two have a bare quote."""
        columns = zip(*map(self._split_plainly, filter(str.strip, lines)), strict=False)
        numbers = [[*map(float, column)] for column in columns if all(map(NUMBER.fullmatch, column))]
        is_counted = any(
            len(column) > 1 and all(b == a + 1 for a, b in itertools.pairwise(column)) for column in numbers
        )
        if not self._are_alike(lines):
            return is_counted and len(lines) > 2
        # A cell's own lines often hold commas, and seldom tabs.
        has_tabs = self._header.separator == "\t"
        if is_counted or (numbers and has_tabs):
            return True
        is_cell = False if has_tabs or (numbers and len(lines) > 2) else self._is_one_cell(lines)
        if is_cell is False:
            raise UsageError(
                f"{place}: a quote opens here and closes {len(lines) - 1} lines on, and each of these lines "
                f"could also be a row; if they are rows, {_QUOTING}, and if not, save the file as JSON lines"
            )
        if is_cell is None and not self._has_warned_of_lines:
            self._has_warned_of_lines = True
            self._warn(
                f"{Path(place).name}: {len(lines)} lines between two quotes were read as one cell; "
                f"if they are rows, {_QUOTING}"
            )
        return False

    def _is_one_cell(self, lines: list[str]) -> bool | None:
        if not self._signs.quotes_cells:
            ahead: list[str] = []
            self._signs.note("".join(itertools.islice(self._take(ahead), _MAX_LINES_AHEAD)))
            self._put_back.extendleft(reversed(ahead))
        return self._signs.is_one_cell("".join(lines))


def _column_names(header: list[str], place: str) -> list[str]:
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise UsageError(f"{place}: two columns have one name; the first row must name each differently")
    return names
