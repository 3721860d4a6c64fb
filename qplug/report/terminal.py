"""A document as plain text that fits 120 columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from tabulate import tabulate
from wcwidth import wcswidth

from qplug.report.document import ANSWER, Advice, Column, Document, Notes, Table, as_typed, printable

WIDTH = 120
# A column's text wraps at the first, and the keys together at the second. Any one column then fits beside
# the keys, and a wider table is split into parts.
COLUMN_WIDTH = 46
KEYS_WIDTH = 70
READABLE_WIDTH = 20
MIN_WIDTH = 16
GAP = 2
# tabulate keeps this much space free beside a header.
HEADER_PADDING = 2
# Variant names have no spaces, and read best when broken between options.
CELL_BREAKS = " :="


@dataclass(frozen=True)
class _Wrapped:
    header: str
    cells: list[str]
    width: int
    column: Column


def to_text(document: Document) -> str:
    parts = ["\n".join(wrap(document.heading, WIDTH))]
    for block in document.blocks:
        body = _notes(block) if isinstance(block, Notes) else _table(block)
        parts.append(f"{block.title}\n{body}" if block.title else body)
    if document.answer:
        parts.append("\n".join([ANSWER, *map(_advice, document.answer)]))
    return "\n\n".join(parts) + "\n"


def wrap(text: str, width: int, breaks: str = " ") -> list[str]:
    """Lines of at most `width` terminal cells, broken after one of `breaks`, or else anywhere."""
    lines = [""]
    for word in _words(text, breaks):
        for piece in [word] if wcswidth(word.rstrip()) <= width else word:
            if lines[-1] and wcswidth((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines]


def _words(text: str, breaks: str) -> list[str]:
    return re.split(f"(?<=[{breaks}])", printable(text))


def _notes(notes: Notes) -> str:
    return "\n".join(map(_note, notes.lines))


def _note(line: str) -> str:
    return "  " + "\n    ".join(wrap(line, WIDTH - 4))


def _advice(advice: Advice) -> str:
    """A command stays on one line however long it is, so that it can be copied."""
    return _note(advice.text) + (f"\n      {as_typed(advice.command)}" if advice.command else "")


def _table(table: Table) -> str:
    if table.spare is not None:
        for columns in _ever_narrower(table, table.spare):
            if _width(columns) <= WIDTH:
                return _tabulate(columns)
    limit = COLUMN_WIDTH
    keys = [_wrap_column(column, limit) for column in table.keys]
    while _width(keys) > KEYS_WIDTH and limit > 2 * HEADER_PADDING:
        limit -= 1
        keys = [_wrap_column(column, limit) for column in table.keys]
    columns = [_wrap_column(column, COLUMN_WIDTH) for column in table.columns]
    return "\n\n".join(_tabulate([*keys, *part]) for part in _split(columns, WIDTH - _width(keys) - GAP))


def _ever_narrower(table: Table, spare: Sequence[str]) -> Iterator[list[_Wrapped]]:
    """Text wraps as far as it still reads well, then the spare columns go, and then text wraps further."""
    steps = [(limit, 0) for limit in range(COLUMN_WIDTH, READABLE_WIDTH, -1)]
    steps += [(READABLE_WIDTH, dropped) for dropped in range(len(spare))]
    steps += [(limit, len(spare)) for limit in range(READABLE_WIDTH, MIN_WIDTH - 1, -1)]
    for limit, dropped in steps:
        kept = [column for column in table.columns if column.header not in spare[:dropped]]
        yield [_wrap_column(column, limit) for column in (*table.keys, *kept)]


def _wrap_column(column: Column, limit: int) -> _Wrapped:
    cells = [wrap(cell.text, limit, CELL_BREAKS) for cell in column.cells]
    cell_width = max(wcswidth(line) for lines in cells for line in lines)
    # A header takes more lines rather than more width, as far as its words allow.
    longest_word = max(wcswidth(word.rstrip()) for word in _words(column.header, CELL_BREAKS))
    room = min(max(cell_width, longest_word + HEADER_PADDING), limit) - HEADER_PADDING
    header = wrap(column.header, room, CELL_BREAKS)
    width = max(cell_width, *(wcswidth(line) + HEADER_PADDING for line in header))
    return _Wrapped("\n".join(header), ["\n".join(lines) for lines in cells], width, column)


def _width(columns: Sequence[_Wrapped]) -> int:
    return sum(column.width + GAP for column in columns) - GAP


def _split(columns: Sequence[_Wrapped], room: int) -> list[list[_Wrapped]]:
    """Parts that each fit `room`. A group is divided only if it is too wide for a part of its own."""
    parts: list[list[_Wrapped]] = [[]]
    for _, members in groupby(columns, key=lambda wrapped: wrapped.column.group):
        group = list(members)
        for piece in [group] if _width(group) <= room else [[column] for column in group]:
            if parts[-1] and _width([*parts[-1], *piece]) > room:
                parts.append([])
            parts[-1].extend(piece)
    return parts


def _tabulate(columns: Sequence[_Wrapped]) -> str:
    height = max(column.header.count("\n") for column in columns)
    text = tabulate(
        zip(*(column.cells for column in columns), strict=True),
        # Short headers are pushed down, to stand on the rule.
        headers=["\n" * (height - column.header.count("\n")) + column.header for column in columns],
        colalign=["right" if column.column.numeric else "left" for column in columns],
        disable_numparse=True,
    )
    return "\n".join(line.rstrip() for line in text.split("\n"))
