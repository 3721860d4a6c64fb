"""The fastest, smallest and most faithful variant, and what each costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qplug.measure.judge import damage
from qplug.measure.metrics import CLOCKS, QUALITY, label, percent, ratio, show, size, style
from qplug.report.columns import clocks_used, value
from qplug.report.document import Award
from qplug.results import BASELINE, Result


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


def run_awards(results: Sequence[Result]) -> Iterator[Award]:
    """`results` are the rows that ran."""
    for clock in reversed(clocks_used(results)):
        has_ratios = any(clock.speedup in result.metrics for result in results)
        yield from _contest(f"Fastest ({clock.name})", clock.speedup if has_ratios else clock.time, results)
    yield from _contest("Smallest", size_metric(results), results)
    if metric := quality_metric(results):
        yield from _contest("Most faithful", metric, results)


def _contest(title: str, metric: str, results: Sequence[Result]) -> Iterator[Award]:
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
    yield Award(title, winner.variant, costs_of(winner, results), [*caveats, *winner.warnings])


def costs_of(result: Result, results: Sequence[Result]) -> tuple[str, ...]:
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
