"""Judges a row's figures. The warnings hold no figures, so that equal ones can be grouped."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import NormalDist

from qplug.measure.metrics import CLOCKS, NOISY_WIDTH, label, style
from qplug.records import Metric
from qplug.results import BASELINE, Result

NOT_FINITE = "the value was NaN or infinite"
LOW_COVERAGE = "coverage is low: most of the model's bytes were left as they were"
NO_SMALLER = "the result is no smaller than the original"
MIN_COVERAGE = 0.5
# A ratio above this is printed as 1.00x, and is not called slower.
SLOWER_BELOW = 0.995
# Where output stops being usable, by the change in what the data's labels measure.
LABELLED_LIMITS = {
    "accuracy_change": -0.05,
    "spearman_change": -0.05,
    "ndcg_at_10_change": -0.05,
    "chrf_change": -5.0,
    "wer_change": 0.05,
}
# The same, by the distance from the baseline's outputs. The first that a row has is the nearest to its task:
# logits can move far and predict the same. A cosine of 0.98 is a relative error of 0.2.
UNLABELLED_LIMITS = {
    "image_psnr_db": 20.0,
    "box_map_to_baseline": 0.7,
    "wer_to_baseline": 0.15,
    "chrf_to_baseline": 70.0,
    "neighbour_overlap": 0.8,
    "top1_agreement": 0.9,
    "kl": 0.5,
    "cosine": 0.98,
    "rel_error": 0.2,
    "psnr_db": 20.0,
}
DAMAGE_LIMITS = LABELLED_LIMITS | UNLABELLED_LIMITS
# A next token is often a near tie between good words, so even a faithful 4-bit model changes many.
MIN_TOKEN_AGREEMENT = 0.6
# Samples that all score alike give an interval without a width. This many show, at 95%, that under a tenth
# of other inputs would differ.
_MIN_UNANIMOUS = 30
_MAX_SAMPLES_ADVISED = 10_000


def judge(result: Result, *, random_weights: bool = False) -> Result:
    """The same row with the standard warnings added. Judging twice adds nothing."""
    if result.status != "ok":
        return result
    result = without_nonfinite(result)
    found = [*_speed_warnings(result), *_size_warnings(result), *_quality_warnings(result, random_weights)]
    return replace(result, warnings=tuple(dict.fromkeys([*result.warnings, *found])))


def deciding_quality(result: Result) -> list[Metric]:
    """Return the one metric that the row's verdict rests on, or none if its quality was not measured.

    Labels decide where there are any. Where they show a loss but are too few to prove it, the distance from
    the baseline's outputs may.
    """
    labelled = [metric for name, metric in result.metrics.items() if _kind(name) in LABELLED_LIMITS]
    unlabelled = _nearest_to_task(result)
    if lost := [metric for metric in labelled if _is_surely_past(metric)]:
        return lost[:1]
    # A language model's questions cover little of what it is used for, so they can only speak against it.
    if not labelled or (unlabelled and "perplexity" in result.metrics):
        return unlabelled
    is_proven = _room(labelled[0], labelled[0].value) < 0 and any(map(_is_surely_past, unlabelled))
    return unlabelled if is_proven else labelled[:1]


def damage(result: Result) -> str | None:
    """Say why the row's output is unusable, or return `None` unless the evidence shows that it is."""
    nonfinite = result.metrics.get("nonfinite")
    if (nonfinite and nonfinite.value > 0) or NOT_FINITE in map(result.absent.get, DAMAGE_LIMITS):
        return "it holds NaN or infinite values"
    for metric in filter(_is_surely_past, deciding_quality(result)):
        side = "below" if style(metric.name).better == "higher" else "above"
        return f"{label(metric.name)} is {side} {_spelled_limit(metric)}"
    return None


def doubt(result: Result) -> str | None:
    """Say that the samples are too few to show whether the row is damaged, and how many would be enough."""
    error = result.metrics.get("rel_error")
    # Equal answers leave nothing to doubt, however few they are.
    if damage(result) or (error and error.value == 0):
        return None
    for metric in filter(_is_in_doubt, deciding_quality(result)):
        needed = _samples_needed(metric)
        if needed > _MAX_SAMPLES_ADVISED:
            return f"{label(metric.name)} is too near its limit of {_spelled_limit(metric)} to tell"
        enough = f"; about {needed:,.0f} would do" if needed else ""
        return f"too few samples to tell by {label(metric.name)}{enough}"
    for metric in deciding_quality(result):
        if metric.low == metric.high and (metric.count or math.inf) < _MIN_UNANIMOUS:
            return f"too few samples to tell by {label(metric.name)}; about {_MIN_UNANIMOUS} would do"
    return None


def is_past_limit(result: Result) -> bool:
    """Tell whether the deciding figure itself lies past its limit, whatever its interval allows."""
    return any(_room(metric, metric.value) < 0 for metric in deciding_quality(result))


def _kind(name: str) -> str:
    return name.partition(":")[0]


def _nearest_to_task(result: Result) -> list[Metric]:
    present = [result.metrics[name] for name in UNLABELLED_LIMITS if name in result.metrics]
    # For a model that writes, KL says more than the many near ties that a faithful one overturns.
    if "kl" in result.metrics and ("perplexity" in result.metrics or any(map(_is_of_tokens, present))):
        present = [metric for metric in present if metric.name != "top1_agreement"]
    return present[:1]


def _is_of_tokens(metric: Metric) -> bool:
    return metric.name == "top1_agreement" and metric.unit == "tokens"


def _limit(metric: Metric) -> float:
    return MIN_TOKEN_AGREEMENT if _is_of_tokens(metric) else DAMAGE_LIMITS[_kind(metric.name)]


def _spelled_limit(metric: Metric) -> str:
    """Spell the limit in the unit of the metric's column, without the zeros that a figure would have."""
    text = style(metric.name).format(_limit(metric))
    return re.sub(r"\.?0+(?![.\d])", "", text).replace(" pt", " points")


def _room(metric: Metric, value: float) -> float:
    """Return how far a value of the metric lies on the good side of its limit."""
    return (value - _limit(metric)) * (1 if style(metric.name).better == "higher" else -1)


def _rooms(metric: Metric) -> Iterable[float]:
    """Return the room at each end of the interval. A figure that has none is taken at its word."""
    return [_room(metric, metric.value if end is None else end) for end in (metric.low, metric.high)]


def _is_surely_past(metric: Metric) -> bool:
    return max(_rooms(metric)) < 0


def _is_in_doubt(metric: Metric) -> bool:
    return min(_rooms(metric)) < 0 <= max(_rooms(metric))


def _samples_needed(metric: Metric) -> float:
    """Return the count at which the same figure's interval would clear the limit, or 0 if that is unknown."""
    room, limit = _room(metric, metric.value), _limit(metric)
    # One sample shows no spread to go by.
    if metric.count == 1:
        return _MIN_UNANIMOUS
    if not (metric.count and room):
        return 0 if room else math.inf
    if metric.name == "top1_agreement":
        # Wilson's interval holds the limit for as long as the limit's own spread reaches the figure.
        needed = NormalDist().inv_cdf(0.975) ** 2 * limit * (1 - limit) / room**2
    else:
        far_end = min(_rooms(metric)) if room > 0 else max(_rooms(metric))
        needed = metric.count * (1 - far_end / room) ** 2
    step: int = 10 ** max(0, len(str(math.ceil(needed))) - 2)
    return math.ceil(needed / step) * step


def _speed_warnings(result: Result) -> Iterator[str]:
    noisy = False
    for clock in CLOCKS:
        speedup = result.metrics.get(clock.speedup)
        if speedup and speedup.value < SLOWER_BELOW and (speedup.high is None or speedup.high < 1):
            yield f"slower than the baseline in {clock.name} time"
        # Interleaving cancels drift from a ratio, so a steady ratio excuses a wandering time.
        timing = speedup or result.metrics.get(clock.time)
        noisy = noisy or (timing is not None and _is_noisy(timing))
    if noisy:
        yield "timings are noisy; close other programs, or raise --repeats"
    timed = any(clock.time in result.metrics for clock in CLOCKS)
    if timed and re.search(r"\breference\b", result.implementation or ""):
        yield "a plain-torch reference path was timed, which says nothing about the kernels' speed"


def _size_warnings(result: Result) -> Iterator[str]:
    if result.variant == BASELINE or result.layers is None:
        return
    coverage, ratio = result.metrics.get("coverage"), result.metrics.get("disk_ratio")
    if coverage and coverage.value < MIN_COVERAGE:
        yield LOW_COVERAGE
    if ratio and ratio.value >= 1:
        yield NO_SMALLER


def _quality_warnings(result: Result, random_weights: bool) -> Iterator[str]:
    if cause := damage(result):
        yield f"output is badly damaged: {cause}"
    if random_weights and result.variant != BASELINE and deciding_quality(result):
        yield "quality was measured on random weights, and trained ones can behave very differently"
    if simulated := [label(name) for name, metric in result.metrics.items() if metric.simulated]:
        yield f"simulated (*) rather than measured on the runtime itself: {', '.join(simulated)}"


def _is_noisy(metric: Metric) -> bool:
    if metric.low is None or metric.high is None:
        return False
    return metric.high - metric.low > NOISY_WIDTH * metric.value


def without_nonfinite(result: Result) -> Result:
    """The result with each NaN or infinite metric moved to `absent`, and such bounds and samples dropped."""
    kept = {
        name: replace(
            metric,
            low=_if_finite(metric.low),
            high=_if_finite(metric.high),
            stderr=_if_finite(metric.stderr),
            samples=tuple(filter(math.isfinite, metric.samples)),
        )
        for name, metric in result.metrics.items()
        if math.isfinite(metric.value)
    }
    lost = {name: NOT_FINITE for name in result.metrics if name not in kept}
    return replace(result, metrics=kept, absent={**result.absent, **lost})


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
