"""The cards that lead the page: the fastest, smallest and most faithful variant, and what each costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from qplug.report.columns import value
from qplug.report.grids import clocks_used, compressed_variants, geomean, rows_by_case
from qplug.report.html.elements import tag
from qplug.report.layout import describe_goal
from qplug.report.metrics import CLOCKS, QUALITY, label, percent, ratio, show, size, style
from qplug.report.warnings import damage
from qplug.results import BASELINE, Report, Result


@dataclass(frozen=True)
class _Award:
    title: str
    variant: str
    facts: tuple[str, ...]
    caveats: Sequence[str] = ()


def answer_cards(report: Report) -> list[Element]:
    """A variant that wins several titles on the same facts gets one card for them all."""
    winners: dict[object, list[_Award]] = {}
    for award in _run_awards(report) if report.kind == "run" else _grid_awards(report):
        winners.setdefault((award.variant, award.facts), []).append(award)
    return [tag("div", *map(_card, winners.values()), class_="cards")] if winners else []


def is_reference(result: Result) -> bool:
    """Whether the row is the one that others are compared with: the baseline, or an uncompressed export."""
    return result.variant == BASELINE or value(result, "disk_ratio") == 1


def quality_metric(results: Sequence[Result]) -> str | None:
    """The measure of faithfulness that is closest to the user's task, among those taken."""
    compressed = [result for result in results if not is_reference(result)]
    return next((name for name in QUALITY if any(name in result.metrics for result in compressed)), None)


def size_metric(results: Sequence[Result]) -> str:
    """Exported models have a size on disk only, and that is then the one size that all rows share."""
    return "disk_bytes" if any("disk_ratio" in result.metrics for result in results) else "weight_bytes"


def _card(awards: Sequence[_Award]) -> Element:
    caveats = dict.fromkeys(caveat for award in awards for caveat in award.caveats)
    lines = [tag("li", fact) for fact in awards[0].facts]
    lines += [tag("li", caveat, class_="caveat") for caveat in caveats]
    title = tag("h3", " · ".join(award.title for award in awards))
    return tag("article", title, tag("p", awards[0].variant, class_="winner"), tag("ul", *lines))


def _run_awards(report: Report) -> Iterator[_Award]:
    results = [result for result in report.results if result.status == "ok"]
    if tuning := report.tuning:
        for result in results:
            if result.variant == tuning.chosen:
                caveats = ["nothing beats the baseline"] if result.variant == BASELINE else result.warnings
                yield _Award(
                    f"Tuned for {describe_goal(tuning)}", result.variant, _costs(result, results), caveats
                )
    for clock in reversed(clocks_used(results)):
        has_ratios = any(clock.speedup in result.metrics for result in results)
        yield from _contest(f"Fastest ({clock.name})", clock.speedup if has_ratios else clock.time, results)
    yield from _contest("Smallest", size_metric(results), results)
    if metric := quality_metric(results):
        yield from _contest("Most faithful", metric, results)


def _contest(title: str, metric: str, results: Sequence[Result]) -> Iterator[_Award]:
    """The best usable row by one metric. The baseline can win, except at being faithful to itself."""
    sign = -1 if style(metric).better == "higher" else 1
    scored = []
    for result in results:
        is_unit = result.variant == BASELINE and any(metric == clock.speedup for clock in CLOCKS)
        score = 1.0 if is_unit else value(result, metric)
        if score is not None and not (metric in QUALITY and is_reference(result)):
            scored.append((sign * score, result))
    ranking = [result for _, result in sorted(scored, key=lambda entry: entry[0])]
    if not ranking:
        return
    winner = next((result for result in ranking if not damage(result)), ranking[0])
    passed_over = ranking[: ranking.index(winner)]
    caveats = [f"{result.variant} does better, but its output is badly damaged" for result in passed_over]
    if winner.variant == BASELINE:
        caveats.insert(0, "no usable variant beats the baseline")
    yield _Award(title, winner.variant, _costs(winner, results), [*caveats, *winner.warnings])


def _costs(result: Result, results: Sequence[Result]) -> tuple[str, ...]:
    facts = []
    for clock in CLOCKS:
        if time := result.metrics.get(clock.time):
            speedup = value(result, clock.speedup)
            gain = f", {ratio(speedup)} the baseline's speed" if speedup else ""
            facts.append(f"{show(time)} ms {clock.name}{gain}")
    bytes_name = size_metric(results)
    if held := value(result, bytes_name):
        whole = next((value(other, bytes_name) for other in results if is_reference(other)), None)
        share = f", {percent(held / whole)} of the original" if whole and not is_reference(result) else ""
        facts.append(f"{size(held)} {'on disk' if bytes_name == 'disk_bytes' else 'of weights'}{share}")
    quality = [f"{label(name)} {show(result.metrics[name])}" for name in QUALITY if name in result.metrics]
    return (*facts, ", ".join(quality)) if quality else tuple(facts)


def _grid_awards(report: Report) -> Iterator[_Award]:
    rows = rows_by_case(report.results)
    for clock in clocks_used(report.results):
        speedups = {
            variant: [speedup for row in rows if (speedup := row.get(variant, clock.speedup))]
            for variant in compressed_variants(report.results)
        }
        means = {variant: mean for variant in speedups if (mean := geomean(speedups[variant]))}
        if means:
            best = max(means, key=means.__getitem__)
            cells = speedups[best]
            facts = (
                f"{ratio(means[best])} the baseline's speed, by geomean",
                f"from {ratio(min(cells))} to {ratio(max(cells))}",
                f"faster in {sum(speedup > 1 for speedup in cells)} of {len(cells)} cases",
            )
            caveats = ["no variant beats the baseline overall"] if means[best] < 1 else []
            yield _Award(f"Fastest ({clock.name})", best, facts, caveats)
