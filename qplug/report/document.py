"""Tables and notes with no markup yet: what the terminal, Markdown and HTML writers all start from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qplug.errors import printable as printable
from qplug.results import Case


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
    """`keys` name the rows, and are repeated in each part of a split table.

    With `spare`, a terminal keeps it in one part, and may leave out the columns of these headers, in order.
    """

    title: str
    keys: Sequence[Column]
    columns: Sequence[Column]
    spare: Sequence[str] | None = None


@dataclass(frozen=True)
class Notes:
    title: str
    lines: Sequence[str]


Section = Table | Notes


ANSWER = "The answer"


@dataclass(frozen=True)
class Advice:
    """A line of the answer. One that recommends a `variant` says for which `goals`, such as "speed".

    `case` and `device` say what it holds for, in a report of several shapes or several kinds of device.
    `runtime` is where to run the variant, unless that is torch.
    """

    text: str
    goals: tuple[str, ...] = ()
    variant: str | None = None
    command: str | None = None
    case: Case | None = None
    device: str | None = None
    runtime: str | None = None


@dataclass(frozen=True)
class Document:
    heading: str
    blocks: Sequence[Section]
    answer: Sequence[Advice] = ()


@dataclass(frozen=True)
class Award:
    """A variant that wins a title, with what it costs."""

    title: str
    variant: str
    facts: tuple[str, ...]
    caveats: Sequence[str] = ()


def as_typed(text: str) -> str:
    """`printable`, but with every space kept, as a command or a program needs them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def text_column(header: str, texts: Iterable[str | None], group: str = "") -> Column:
    return Column(header, [Cell(text) if text else EMPTY for text in texts], group)


def filled(columns: Iterable[Column]) -> list[Column]:
    """The columns that have something to show."""
    return [column for column in columns if any(cell != EMPTY for cell in column.cells)]


def nonempty(blocks: Iterable[Section]) -> list[Section]:
    """The notes that have lines, and the tables that have rows."""
    return [block for block in blocks if (block.lines if isinstance(block, Notes) else filled(block.keys))]
