"""A document as GitHub-flavoured Markdown, in which names and messages stay text."""

from __future__ import annotations

import re

from tabulate import tabulate

from qplug.report.document import ANSWER, Advice, Document, Notes, Table, as_typed, printable

_MARKUP = re.compile(
    r"""
    [\\`*\[\]<>|&~$\#]               # always special
    | (?<![^\W_])_ | _(?![^\W_])     # an underscore is, except inside a word
    | :(?=//) | (?<=www)\.           # bare addresses become links
    """,
    re.VERBOSE | re.IGNORECASE,
)
# What would start a nested list or a rule at the head of an item.
_BLOCK_MARKER = re.compile(r"^(\d*)([-+.)])")


def to_markdown(document: Document) -> str:
    parts = [f"## {escape(document.heading)}"]
    if document.answer:
        parts += [f"### {ANSWER}", *map(_advice, document.answer)]
    for block in document.blocks:
        if block.title:
            parts.append(f"### {escape(block.title)}")
        parts.append(_list(block) if isinstance(block, Notes) else _table(block))
    return "\n\n".join(parts) + "\n"


def escape(text: str) -> str:
    """Text that renders as itself within a line."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _advice(advice: Advice) -> str:
    # Unlike a fence, an indented block cannot be ended by what is in it.
    return escape(advice.text) + (f"\n\n    {as_typed(advice.command)}" if advice.command else "")


def _list(notes: Notes) -> str:
    return "\n".join("- " + _BLOCK_MARKER.sub(r"\1\\\2", escape(line)) for line in notes.lines)


def _table(table: Table) -> str:
    columns = [*table.keys, *table.columns]
    return tabulate(
        zip(*([escape(cell.text) for cell in column.cells] for column in columns), strict=True),
        headers=[escape(column.header) for column in columns],
        colalign=["right" if column.numeric else "left" for column in columns],
        tablefmt="pipe",
        disable_numparse=True,
    )
