"""Puts the page together: the answer first, then the evidence."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, tostring

from qplug.measure.metrics import label, show
from qplug.report.cards import card_folder
from qplug.report.document import Award, Table, text_column
from qplug.report.html.elements import block_elements, section, tag, verbatim
from qplug.report.layout import Layout, layouts_of
from qplug.results import Report, Result


def to_html(report: Report, images: Path) -> str:
    """The whole page. `images` is the folder in which metrics left a PNG for each variant."""
    layouts = layouts_of(report)
    main = tag("main")
    for layout in layouts:
        card = layout.report.environment.get("device")
        is_own = card == report.environment.get("device")
        title = "qplug report" if len(layouts) == 1 else f"qplug report: {card}"
        main.append(tag("header", tag("h1", title), tag("p", layout.heading())))
        main.extend(
            _sections(layout, images if is_own else images.parent / card_folder(str(card)) / images.name)
        )
    script = verbatim("script", _asset("sort.js"))
    page = tag("html", _head(layouts[0].heading(), script), tag("body", main, script), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _sections(layout: Layout, images: Path) -> list[Element]:
    above, below = layout.figures()
    results = [element for block in layout.results() for element in block_elements(block)]
    return [
        *section("The answer", _answer_cards(layout.awards())),
        *(element for titled in above.items() for element in section(*titled)),
        *section("Results", results or [tag("p", "Nothing has been measured yet.")]),
        *(element for titled in below.items() for element in section(*titled)),
        *section("Images", _images(layout.report.results, images)),
        *section("Workload and machine", _facts(layout.report)),
    ]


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
        verbatim("style", _asset("style.css")),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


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


def _answer_cards(awards: Iterable[Award]) -> list[Element]:
    """A variant that wins several titles on the same facts gets one card for them all."""
    winners: dict[object, list[Award]] = {}
    for award in awards:
        winners.setdefault((award.variant, award.facts), []).append(award)
    return [tag("div", *map(_card, winners.values()), class_="cards")] if winners else []


def _card(awards: Sequence[Award]) -> Element:
    caveats = dict.fromkeys(caveat for award in awards for caveat in award.caveats)
    lines = [tag("li", fact) for fact in awards[0].facts]
    lines += [tag("li", caveat, class_="caveat") for caveat in caveats]
    title = tag("h3", " · ".join(award.title for award in awards))
    return tag("article", title, tag("p", awards[0].variant, class_="winner"), tag("ul", *lines))
