"""Tables and notes with no markup yet: what the terminal, Markdown and HTML writers all start from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qplug.errors import printable as printable


@dataclass(frozen=True)
class Cell:
    """`value` is what a numeric cell sorts by."""

    text: str
    value: float | None = None


EMPTY = Cell("-")


@dataclass(frozen=True)
class Column:
    """Columns of one `group` stay together when a table is split to fit a terminal."""

    header: str
    cells: Sequence[Cell]
    group: str = ""

    @property
    def numeric(self) -> bool:
        return any(cell.value is not None for cell in self.cells)


@dataclass(frozen=True)
class Table:
    """`keys` name the rows, and are repeated in each part of a split table."""

    title: str
    keys: Sequence[Column]
    columns: Sequence[Column]


@dataclass(frozen=True)
class Notes:
    title: str
    lines: Sequence[str]


Section = Table | Notes


@dataclass(frozen=True)
class Document:
    heading: str
    blocks: Sequence[Section]


@dataclass(frozen=True)
class Award:
    """A variant that wins a title, with what it costs."""

    title: str
    variant: str
    facts: tuple[str, ...]
    caveats: Sequence[str] = ()


def text_column(header: str, texts: Iterable[str | None], group: str = "") -> Column:
    return Column(header, [Cell(text) if text else EMPTY for text in texts], group)


def filled(columns: Iterable[Column]) -> list[Column]:
    """The columns that have something to show."""
    return [column for column in columns if any(cell != EMPTY for cell in column.cells)]


def nonempty(blocks: Iterable[Section]) -> list[Section]:
    """The notes that have lines, and the tables that have rows."""
    return [block for block in blocks if (block.lines if isinstance(block, Notes) else filled(block.keys))]
