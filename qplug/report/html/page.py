"""Puts the page together: the answer first, then the evidence."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from qplug.report.cards import card_folder
from qplug.report.document import ANSWER, Advice, Award, Table, as_typed, text_column
from qplug.report.html import samples
from qplug.report.html.elements import block_elements, section, tag, verbatim
from qplug.report.layout import Layout, layouts_of
from qplug.results import Report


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
    results = [element for block in layout.page_results() for element in block_elements(block)]
    return [
        *section(ANSWER, [*map(_advice, layout.answer()), *_answer_cards(layout.awards())]),
        *(element for titled in above.items() for element in section(*titled)),
        *section("Results", results or [tag("p", "Nothing has been measured yet.")]),
        *(element for titled in below.items() for element in section(*titled)),
        *section("Images", samples.images(layout.report.results, images)),
        *section("Generations", samples.generations(layout.report.results)),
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


def _facts(report: Report) -> list[Element]:
    facts = [
        (key, fact)
        for key, fact in [*report.workload.items(), *report.environment.items()]
        if fact is not None
    ]
    names = text_column("setting", (key for key, _ in facts))
    return block_elements(Table("", [names], [text_column("value", (str(fact) for _, fact in facts))]))


def _advice(advice: Advice) -> Element:
    command = [verbatim("pre", as_typed(advice.command))] if advice.command else []
    return tag("div", tag("p", advice.text), *command, class_="advice ship" if advice.variant else "advice")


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
