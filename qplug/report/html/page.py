"""Puts the page together: the answer first, then the evidence."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, tostring

from qplug.compress.recipe import Recipe
from qplug.report.document import Notes, Table, printable, text_column
from qplug.report.html.answer import answer_cards
from qplug.report.html.elements import block_elements, scrolling, section, tag
from qplug.report.html.heatmaps import heat_maps
from qplug.report.html.tradeoffs import tradeoff_charts
from qplug.report.layout import heading, tables_and_notes
from qplug.report.metrics import label, percent, show
from qplug.results import Report, Result, Tuning


def to_html(report: Report, images: Path) -> str:
    """The whole page. `images` is the folder in which metrics left a PNG for each variant."""
    is_run = report.kind == "run"
    results = [element for block in tables_and_notes(report) for element in block_elements(block)]
    main = tag(
        "main",
        tag("header", tag("h1", "qplug report"), tag("p", heading(report))),
        *section("The answer", answer_cards(report)),
        *section("Heat maps", [] if is_run else heat_maps(report)),
        *section("Results", results or [tag("p", "Nothing has been measured yet.")]),
        *section("Quality against cost", tradeoff_charts(report.results) if is_run else []),
        *section("The layers that cause most error", _worst_layers(report.tuning) if report.tuning else []),
        *section("Recipe", _recipe(report.tuning) if report.tuning else []),
        *section("Images", _images(report.results, images)),
        *section("Workload and machine", _facts(report)),
    )
    script = _verbatim("script", _asset("sort.js"))
    page = tag("html", _head(heading(report), script), tag("body", main, script), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _head(title: str, script: Element) -> Element:
    # The browser itself then refuses any request, and any script but ours.
    digest = base64.b64encode(hashlib.sha256((script.text or "").encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"qplug: {title}"),
        _verbatim("style", _asset("style.css")),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _verbatim(name: str, text: str) -> Element:
    """An element that keeps its line breaks."""
    element = Element(name)
    element.text = text
    return element


def _recipe(tuning: Tuning) -> list[Element]:
    lines = Recipe(tuning.recipe).to_toml().split("\n")
    tried = block_elements(Notes("Tried", tuning.attempts)) if tuning.attempts else []
    return [_verbatim("pre", "\n".join(map(printable, lines))), *tried]


def _worst_layers(tuning: Tuning) -> list[Element]:
    figures = []
    for variant in dict.fromkeys(layer.variant for layer in tuning.worst_layers):
        rows = [
            tag(
                "tr",
                tag("td", layer.layer, class_="name"),
                tag("td", percent(layer.share), class_="bar", style=f"--share: {layer.share:.1%}"),
                tag("td", layer.chosen, class_="name"),
            )
            for layer in tuning.worst_layers
            if layer.variant == variant
        ]
        headers = (tag("th", text, scope="col") for text in ("layer", "share of error", "chosen"))
        table = tag("table", tag("thead", tag("tr", *headers)), tag("tbody", *rows))
        figures.append(tag("figure", tag("figcaption", f"With {variant}"), scrolling(table)))
    note = tag("p", "Each layer's estimated share of the squared error, if every layer had the same variant.")
    return [note, tag("div", *figures, class_="maps")] if figures else []


def _images(results: Sequence[Result], folder: Path) -> list[Element]:
    figures = []
    for result in results:
        # The metric shows that the file is this run's, and not left from an earlier one.
        if psnr := result.metrics.get("image_psnr_db"):
            try:
                picture = (folder / f"{quote(result.variant, safe='', errors='replace')}.png").read_bytes()
            except OSError:
                continue
            source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
            image = tag("img", src=source, alt=f"The baseline's images above those of {result.variant}")
            caption = tag("figcaption", f"{result.variant}: {label(psnr.name)} {show(psnr)}")
            figures.append(tag("figure", caption, image))
    note = tag("p", "The baseline's images are on top, and the variant's from the same seeds below.")
    return [note, tag("div", *figures, class_="charts")] if figures else []


def _facts(report: Report) -> list[Element]:
    facts = [
        (key, fact)
        for key, fact in [*report.workload.items(), *report.environment.items()]
        if fact is not None
    ]
    names = text_column("setting", (key for key, _ in facts))
    return block_elements(Table("", [names], [text_column("value", (str(fact) for _, fact in facts))]))
