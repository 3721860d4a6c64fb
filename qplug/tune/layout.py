"""The sections that a search adds to a model's report."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from qplug.measure.metrics import label, percent, style
from qplug.report.document import Award, Cell, Column, Notes, Section, Table, printable, text_column
from qplug.report.html.elements import block_elements, scrolling, tag, verbatim
from qplug.report.layout import Figures
from qplug.results import BASELINE, Report, Tuning
from qplug.run.awards import costs_of
from qplug.run.layout import RunLayout
from qplug.variants.recipe import Recipe

WORST_LAYERS_SHOWN = 5


class TuneLayout(RunLayout):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        assert report.tuning is not None
        self._tuning = report.tuning

    def awards(self) -> Iterator[Award]:
        results = [result for result in self.report.results if result.status == "ok"]
        title = f"Tuned for {_describe_goal(self._tuning)}"
        for result in results:
            if result.variant == self._tuning.chosen:
                caveats = ["nothing beats the baseline"] if result.variant == BASELINE else result.warnings
                yield Award(title, result.variant, costs_of(result, results), caveats)
        yield from super().awards()

    def conclusion(self) -> list[Section]:
        return _conclusion(self._tuning)

    def figures(self) -> tuple[Figures, Figures]:
        above, below = super().figures()
        below["The layers that cause most error"] = _worst_layers(self._tuning)
        return above, below | {"Recipe": _recipe(self._tuning)}


def _describe_goal(tuning: Tuning) -> str:
    bound = "at least" if style(tuning.metric).better == "higher" else "at most"
    return f"least {tuning.objective} with {label(tuning.metric)} {bound} {tuning.limit:g}"


def _conclusion(tuning: Tuning) -> list[Section]:
    worst = [
        layer
        for variant in dict.fromkeys(layer.variant for layer in tuning.worst_layers)
        for layer in [layer for layer in tuning.worst_layers if layer.variant == variant][:WORST_LAYERS_SHOWN]
    ]
    table = Table(
        "The layers that cause most error (estimated, each on its own)",
        [text_column("layer", (layer.layer for layer in worst))],
        [
            text_column("with", (layer.variant for layer in worst)),
            Column("share of error", [Cell(percent(layer.share), layer.share) for layer in worst]),
            text_column("chosen", (layer.chosen for layer in worst)),
        ],
    )
    answer = "nothing beats the baseline" if tuning.chosen == BASELINE else tuning.chosen
    return [table, Notes("Tried", tuning.attempts), Notes("Result", [f"{_describe_goal(tuning)}: {answer}"])]


def _recipe(tuning: Tuning) -> list[Element]:
    lines = Recipe(tuning.recipe).to_toml().split("\n")
    tried = block_elements(Notes("Tried", tuning.attempts)) if tuning.attempts else []
    return [verbatim("pre", "\n".join(map(printable, lines))), *tried]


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
