"""What the models drew or wrote, each variant's beside the baseline's."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element

from qplug.measure.metrics import label, show
from qplug.report.columns import name_of
from qplug.report.html.elements import preformatted, tag
from qplug.results import BASELINE, Result


def images(results: Sequence[Result], folder: Path) -> list[Element]:
    """`folder` is where metrics left a PNG for each variant."""
    # The metric shows that the file is this run's, and not left from an earlier one.
    drawn = {row.variant: psnr for row in results if (psnr := row.metrics.get("image_psnr_db"))}
    figures = []
    for variant, psnr in drawn.items():
        try:
            picture = (folder / f"{quote(variant, safe='', errors='replace')}.png").read_bytes()
        except OSError:
            continue
        source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        image = tag("img", src=source, alt=f"The baseline's images above those of {variant}")
        sheet = tag("div", tag("span", BASELINE), tag("span", variant), image, class_="sheet")
        figures.append(tag("figure", tag("figcaption", f"{variant}: {label(psnr.name)} {show(psnr)}"), sheet))
    return (
        [tag("p", "Images that stand above each other come from the same seed."), *figures] if figures else []
    )


def generations(results: Sequence[Result]) -> list[Element]:
    texts: dict[str, dict[str, str]] = {}
    for result in results:
        for generation in result.generations:
            texts.setdefault(generation.prompt, {})[name_of(result)] = generation.text
    elements = [tag("p", "Decoding is greedy, so after one changed word a text goes its own way.")]
    for prompt, by_variant in texts.items():
        cards = (tag("article", tag("h3", name), preformatted(text)) for name, text in by_variant.items())
        elements += [tag("h3", prompt), tag("div", *cards, class_="cards")]
    return elements if texts else []
