"""A grid's speed-ups as coloured tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from qplug.bench.tables import CaseResults, compressed_variants, rows_by_case
from qplug.measure.metrics import ratio
from qplug.report.columns import case_cell, case_header, case_keys, clocks_used
from qplug.report.html.elements import scrolling, tag
from qplug.results import Report

# The case key that runs across a map. A grid that has none puts its variants there.
ACROSS = {"linear": "m", "bsr": "sparsity"}
# The colour is at its fullest at four times faster or slower.
FULL_COLOUR_OCTAVES = 2

# The speed-ups of one map: by the cells that name a line, then by the header of a column.
Lines = dict[tuple[str, ...], dict[str, float | None]]


def heat_maps(report: Report) -> list[Element]:
    rows = rows_by_case(report.results)
    variants = compressed_variants(report.results)
    across = ACROSS.get(report.kind)
    keys = [key for key in case_keys(row.case for row in rows) if key != across]
    figures = []
    for clock in clocks_used(report.results):
        maps: dict[str, Lines] = {}
        for row in rows:
            for variant in variants:
                title = f"{variant}, {clock.name} time" if across else f"{clock.name} time"
                column = _setting(row, across) if across else variant
                line = maps.setdefault(title, {}).setdefault(tuple(_setting(row, key) for key in keys), {})
                line[column] = row.get(variant, clock.speedup)
        figures += [
            _figure(title, keys, across, lines) for title, lines in maps.items() if _has_figures(lines)
        ]
    if not figures:
        return []
    key = tag("p", "Speed-up over the baseline: blue is faster, and orange is slower.")
    return [key, tag("div", *figures, class_="maps")]


def _setting(row: CaseResults, key: str) -> str:
    return case_cell(key, row.case.get(key)).text


def _has_figures(lines: Lines) -> bool:
    return any(speedup for line in lines.values() for speedup in line.values())


def _figure(title: str, keys: Sequence[str], across: str | None, lines: Lines) -> Element:
    columns = list(dict.fromkeys(column for line in lines.values() for column in line))
    headers = [tag("th", text, scope="col") for text in [*map(case_header, keys), *columns]]
    body = [
        tag("tr", *(tag("th", name, scope="row") for name in names), *(_cell(line, name) for name in columns))
        for names, line in lines.items()
    ]
    table = tag("table", tag("thead", tag("tr", *headers)), tag("tbody", *body), class_="heat")
    caption = f"{title}, by {case_header(across)}" if across else title
    return tag("figure", tag("figcaption", caption), scrolling(table))


def _cell(line: Mapping[str, float | None], column: str) -> Element:
    speedup = line.get(column)
    if not speedup or speedup < 0:
        return tag("td", "-")
    strength = min(abs(math.log2(speedup)) / FULL_COLOUR_OCTAVES, 1)
    kind = "faster" if speedup >= 1 else "slower"
    return tag("td", ratio(speedup), class_=kind, style=f"--strength: {strength:.2f}")
