"""Finds the line of a CSV or TSV file that names its columns, and what separates them."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qplug.errors import UsageError

# Tells whether these names hold a column that can be read.
Recognize = Callable[[list[str]], bool]
NUMBER = re.compile(r"\s*-?\d{1,18}(\.\d+)?\s*")
# No text file holds this character, so nothing splits a row.
ONE_COLUMN = "\0"

# The rarer in prose, the earlier, since the first wins a tie.
_SEPARATORS = "\t;|,"
_MAX_LINES_ABOVE = 30
_MAX_SAMPLED_LINES = 60
_MAX_SAMPLED_CHARACTERS = 2**20


@dataclass(frozen=True)
class Header:
    """`index` counts the lines above it. `is_spaced` says that a space follows each separator."""

    index: int
    separator: str
    is_spaced: bool = False

    def rows(self, lines: list[str]) -> list[list[str]]:
        return list(csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_spaced))


def take_sample(lines: Iterator[str]) -> list[str]:
    """Take enough of a file's first lines to hold its header, and rows that show its separator."""
    sample: list[str] = []
    filled = characters = 0
    for line in lines:
        sample.append(line)
        filled, characters = filled + _has_cells(line), characters + len(line)
        if filled >= _MAX_SAMPLED_LINES or characters > _MAX_SAMPLED_CHARACTERS:
            break
    return sample


def find_header(lines: list[str], recognize: Recognize) -> Header | None:
    """Take the first line that is not blank, unless it is a title to one that names a known column.

    `lines` are the first of the file. The result is `None` if all are blank. Raises `UsageError` where
    either of the first two could be the header.
    """
    separators = _SEPARATORS
    filled = [index for index, line in enumerate(lines) if _has_cells(line)]
    # This is how a file tells Excel its separator.
    if lines and len(told := lines[0].strip('"\n').removeprefix("sep=")) == 1 and "sep=" in lines[0]:
        separators, filled = told, filled[1:]
    found, is_known = None, False
    for index in filled[: _MAX_LINES_ABOVE + 1]:
        header = _separated(lines, index, separators, recognize)
        names, *rows = filter(None, header.rows(lines[index:]))
        if found is None:
            found, is_known = header, recognize(names)
            # A title may be one word that would name a column too, such as "Content".
            if is_known and _count_filled(names) > 1:
                break
        elif recognize(names) and (
            _heads_numbers(names, rows)
            or (not is_known and _is_under_title(header, lines[found.index : index], names, rows))
        ):
            return header
        elif index == filled[1] and (
            _may_head(header, names, rows) or (len(names) == 1 and recognize(names))
        ):
            word = lines[found.index].strip(_SEPARATORS + ' "\n')
            # A column's name that is also a title has a capital.
            if not word.isidentifier() or (is_known and not word.istitle()):
                continue
            if recognize(names) or _heads_numbers(names, rows):
                return header
            if not is_known:
                choices = ", ".join(repr(name.strip()) for name in names if name.strip())
                raise UsageError(
                    f"{word!r} on line {found.index + 1} may name the only column, or be a title above "
                    f"{choices} on line {index + 1}; name the column to read with --column"
                )
    return found


def _has_cells(line: str) -> bool:
    return bool(line.strip(_SEPARATORS + ' "\n'))


def _separated(lines: list[str], index: int, separators: str, recognize: Recognize) -> Header:
    """Of the separators in a line, take the one that gives the most rows below it as many cells."""
    ranks: dict[Header, tuple[float, bool]] = {}
    for separator in separators + ONE_COLUMN:
        (cells,) = Header(index, separator).rows([lines[index]])
        is_spaced = any(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:] if cell)
        header = Header(index, separator, is_spaced)
        names, *rows = filter(None, header.rows(lines[index:]))
        if len(names) > 1 or (separator == ONE_COLUMN and (not ranks or recognize(names))):
            fitting = sum(len(row) == len(names) for row in rows) / max(len(rows), 1)
            ranks[header] = (fitting, recognize(names))
    return max(ranks, key=ranks.__getitem__)


def _heads_numbers(names: list[str], rows: list[list[str]]) -> bool:
    """Whether a name stands over a column of numbers, which is no place for a row of data."""
    if not rows or any(map(NUMBER.fullmatch, names)):
        return False
    columns = zip(names, *rows, strict=False)
    return len(names) > 1 and any(
        name.strip() and all(map(NUMBER.fullmatch, cells)) for name, *cells in columns
    )


def _may_head(header: Header, names: list[str], rows: list[list[str]]) -> bool:
    """Whether this line looks more like a header than like one more row of a single column."""
    if _count_filled(names) == 1:
        words = sum("".join(row).strip().isidentifier() for row in rows)
        return "".join(names).strip().isidentifier() and 2 * words < len(rows)
    are_names = all(re.fullmatch(r"([^\W\d]\w*( \w+){0,2})?", name.strip()) for name in names)
    # The sample may end in the middle of its last row.
    fit = bool(rows) and all(len(row) == len(names) for row in rows[:-1] or rows)
    return are_names and fit and (not header.is_spaced or _heads_numbers(names, rows))


def _is_under_title(header: Header, above: list[str], names: list[str], rows: list[list[str]]) -> bool:
    """Whether the lines above are no table's own, of which this one would be a row that says "text"."""
    if len(names) > 1 and 2 * sum(len(row) > 1 for row in rows) < len(rows):
        return False
    if not _has_cells(above[-1]):
        return True
    # One word over words, or over prose with its commas, names the only column.
    if above[0].strip().isidentifier() and (len(names) == 1 or header.is_spaced):
        return False
    if len(names) == 1:
        return sum(map(_has_cells, above)) == 1 or all(line.startswith("#") for line in above)
    remarks = header.rows([line for line in above if not line.startswith("#")])
    return all(
        _count_filled(row) < _count_filled(names) or _count_filled(row) == 1 or row[0].endswith(":")
        for row in remarks
        if row
    )


def _count_filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
