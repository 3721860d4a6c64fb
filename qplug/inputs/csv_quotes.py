"""Tells from a CSV file's other quotes whether two of them, some lines apart, enclose one cell."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass
class QuotingSigns:
    """What the rows of a file have shown of how it was written. `separator` is one that would need quotes.

    quotes_cells: a cell is in quotes and needs them, so the writer knew the rules.
    has_bare_quotes: a quote stands in a cell that is not in quotes, so the writer did not.
    has_bare_separators: so does a separator, in a table of one column.
    """

    separator: str
    is_one_column: bool
    quotes_cells: bool = False
    has_bare_quotes: bool = False
    has_bare_separators: bool = False

    def note(self, text: str) -> None:
        """Take in whole rows, of which the last may be cut short."""
        edge = r"\n" if self.is_one_column else rf"\n{re.escape(self.separator)}"
        quoted = re.compile(rf'(?<![^{edge}]) *"((?:[^"]|"")*+)(?:"(?![^{edge}])|\Z)')
        for cell in quoted.finditer(text):
            is_closed = cell.end(1) < len(text)
            self.quotes_cells |= is_closed and any(each in cell[1] for each in ('"', "\n", self.separator))
        rest = quoted.sub("", text)
        self.has_bare_quotes |= '"' in rest
        self.has_bare_separators |= self.is_one_column and self.separator in rest

    def is_one_cell(self, text: str) -> bool | None:
        """Whether the quotes of a row of several lines are CSV's own, or `None` if nothing shows it."""
        if self.quotes_cells or '""' in text:
            return None if self.has_bare_quotes else True
        ends_in_inches = re.search(r'\d"$', text)
        return False if self.has_bare_quotes or self.has_bare_separators or ends_in_inches else None
