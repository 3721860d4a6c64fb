"""The sections that a search adds to a model's report."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from qplug.measure.judge import damage
from qplug.measure.metrics import label, percent, size, style
from qplug.report.document import Advice, Cell, Column, Notes, Section, Table, text_column
from qplug.report.html.elements import block_elements, preformatted, scrolling, tag
from qplug.report.layout import Figures
from qplug.results import BASELINE, Report, Tuning
from qplug.run.layout import RunLayout
from qplug.run.ranking import decoding_fault
from qplug.run.recommending import (
    beats_checkpoint,
    checkpoint_bytes,
    checkpoint_cautions,
    costs_of,
)
from qplug.tune.job import LEAST_LOSS, TUNED
from qplug.variants.recipe import Recipe

WORST_LAYERS_SHOWN = 5


class TuneLayout(RunLayout):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        assert report.tuning is not None
        self._tuning = report.tuning

    def answer(self) -> list[Advice]:
        results = [result for result in self.report.results if result.status == "ok"]
        purpose = f"For the {_describe_goal(self._tuning)}"
        chosen = next((result for result in results if result.variant == self._tuning.chosen), None)
        within_size = self._tuning.objective == LEAST_LOSS
        if chosen is None or chosen.variant == BASELINE:
            outcome = (
                "the uncompressed model fits, and is saved" if within_size else "nothing beats the baseline"
            )
            return [Advice(f"{purpose}, {outcome}.")]
        if cause := damage(chosen):
            fix = "raise" if within_size else "tighten"
            return [Advice(f"{purpose}, the saved model is badly damaged ({cause}); {fix} the limit.")]
        goal = "size" if within_size or self._tuning.objective == "size" else "speed"
        checkpoint = checkpoint_bytes(self.report.workload)
        costs = costs_of(chosen, results, checkpoint)
        if goal == "speed" and (fault := decoding_fault(chosen, results)):
            return [Advice(f"{purpose}, the saved model is quicker on a prompt, but {fault}: {costs}.")]
        if self._tuning.objective == "size" and not beats_checkpoint(chosen, checkpoint):
            verdict = Advice(f"{purpose}, nothing beats your checkpoint; the saved model has {costs}.")
        else:
            text = f"{purpose}, ship {chosen.variant}, which is saved in --out: {costs}."
            verdict = Advice(text, (goal,), chosen.variant)
        return [verdict, *map(Advice, checkpoint_cautions([chosen], results, self.report.workload))]

    def conclusion(self) -> list[Section]:
        return _conclusion(self._tuning)

    def figures(self) -> tuple[Figures, Figures]:
        above, below = super().figures()
        below["The layers that cause most error"] = _worst_layers(self._tuning)
        return above, below | {"Recipe": _recipe(self._tuning)}


def _describe_goal(tuning: Tuning) -> str:
    if tuning.objective == LEAST_LOSS:
        limit = size(tuning.limit) if tuning.metric == "disk_bytes" else f"{tuning.limit:g}"
        return f"least loss in {limit} {label(tuning.metric)}"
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
    return [table, Notes("Tried", tuning.attempts)]


def _recipe(tuning: Tuning) -> list[Element]:
    tried = block_elements(Notes("Tried", tuning.attempts)) if tuning.attempts else []
    return [preformatted(Recipe(tuning.recipe).to_toml()), *tried]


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
    of_mix = all(layer.variant == TUNED for layer in tuning.worst_layers)
    case = " of the saved model" if of_mix else ", if every layer had the same variant"
    note = tag("p", f"Each layer's estimated share of the squared error{case}.")
    return [note, tag("div", *figures, class_="maps")] if figures else []
