"""Builds the page as a tree, so that every name and message is escaped when the tree is written."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from qplug.report.document import Cell, Column, Notes, Section, Table, as_typed, printable

# What a window of 1280 pixels takes in a wide font, and where the style sheet wraps a name.
_LETTERS_IN_WINDOW = 145
_LETTERS_IN_NAME = 40


def tag(name: str, /, *children: Element | str, **attributes: str | float) -> Element:
    """An element. In attribute names `class_` means `class`, and `data_value` means `data-value`."""
    element = Element(
        name,
        {
            key.rstrip("_").replace("_", "-"): printable(value) if isinstance(value, str) else f"{value:.1f}"
            for key, value in attributes.items()
        },
    )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def section(title: str, children: list[Element]) -> list[Element]:
    """A titled section, or nothing if there is nothing to put in it."""
    return [tag("section", tag("h2", title), *children)] if children else []


def scrolling(table: Element) -> Element:
    """A frame in which a wide table scrolls, so that the page does not. The keyboard can reach it."""
    return tag("div", table, class_="scroll", tabindex="0")


def block_elements(block: Section) -> list[Element]:
    title = [tag("h3", block.title)] if block.title else []
    if isinstance(block, Notes):
        return [*title, tag("ul", *(tag("li", line) for line in block.lines))]
    return [*title, *(scrolling(_sortable_table([*block.keys, *part])) for part in _parts(block))]


def _parts(table: Table) -> list[list[Column]]:
    """The columns, in runs that each fit the window beside the keys."""
    parts: list[list[Column]] = [[]]
    for column in table.columns:
        if parts[-1] and sum(map(_letters, [*table.keys, *parts[-1], column])) > _LETTERS_IN_WINDOW:
            parts.append([])
        parts[-1].append(column)
    return parts


def _letters(column: Column) -> int:
    """Its least width, with the padding. A figure stays on one line, and other text wraps."""
    texts = [cell.text for cell in column.cells]
    unbroken = (
        texts if column.numeric else [word[:_LETTERS_IN_NAME] for text in texts for word in text.split()]
    )
    return 2 + max(map(len, [*unbroken, *column.header.split()]))


def _sortable_table(columns: list[Column]) -> Element:
    kinds = [_kind(column) for column in columns]
    headers = [
        tag("th", tag("button", column.header, type="button"), scope="col", class_=kind)
        for column, kind in zip(columns, kinds, strict=True)
    ]
    rows = [
        tag("tr", *map(_cell, cells, kinds))
        for cells in zip(*(column.cells for column in columns), strict=True)
    ]
    return tag("table", tag("thead", tag("tr", *headers)), tag("tbody", *rows), class_="sortable")


def _kind(column: Column) -> str:
    return "number" if column.numeric else "name"


def _cell(cell: Cell, kind: str) -> Element:
    order = {} if cell.value is None else {"data_value": str(cell.value)}
    return tag("td", cell.text, class_=kind, **order)


def preformatted(text: str) -> Element:
    """Foreign text with its lines and spaces as they are."""
    return verbatim("pre", "\n".join(map(as_typed, text.strip("\n").expandtabs(4).split("\n"))))


def verbatim(name: str, text: str) -> Element:
    """An element that keeps its line breaks."""
    element = Element(name)
    element.text = text
    return element
