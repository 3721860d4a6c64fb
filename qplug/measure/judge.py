"""Judges a row's figures. The warnings hold no figures, so that equal ones can be grouped."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from qplug.measure.metrics import CLOCKS, QUALITY, TASK_QUALITY, label, style
from qplug.records import Metric
from qplug.results import BASELINE, Result

NOT_FINITE = "the value was NaN or infinite"
LOW_COVERAGE = "coverage is low: most of the model's bytes were left as they were"
NO_SMALLER = "the result is no smaller than the original"
MIN_COVERAGE = 0.5
# The 95% interval's width, as a share of the value, beyond which a timing is called noisy.
NOISY_WIDTH = 0.2
# A ratio above this is printed as 1.00x, and is not called slower.
SLOWER_BELOW = 0.995
# Where output stops being usable. A cosine of 0.98 is a relative error of 0.2.
DAMAGE_LIMITS = {
    "image_psnr_db": 20.0,
    "kl": 0.5,
    "top1_agreement": 0.9,
    "cosine": 0.98,
    "rel_error": 0.2,
    "psnr_db": 20.0,
}
# A next token is often a near tie between good words, so even a faithful 4-bit model changes many.
MIN_TOKEN_AGREEMENT = 0.6
MAX_ACCURACY_LOST = 0.05


def judge(result: Result, *, random_weights: bool = False) -> Result:
    """The same row with the standard warnings added. Judging twice adds nothing."""
    if result.status != "ok":
        return result
    result = without_nonfinite(result)
    found = [*_speed_warnings(result), *_size_warnings(result), *_quality_warnings(result, random_weights)]
    return replace(result, warnings=tuple(dict.fromkeys([*result.warnings, *found])))


def damage(result: Result) -> str | None:
    """Why the row's output is unusable, or `None` if nothing says so."""
    nonfinite = result.metrics.get("nonfinite")
    if (nonfinite and nonfinite.value > 0) or NOT_FINITE in map(result.absent.get, DAMAGE_LIMITS):
        return "it holds NaN or infinite values"
    causes = [*map(_broken_limit, deciding_quality(result)), *map(_lost_accuracy, result.metrics.values())]
    return next(filter(None, causes), None)


def deciding_quality(result: Result) -> list[Metric]:
    """The measures of the user's task, or else the raw error: logits can move far and predict the same."""
    names = [name for name in TASK_QUALITY if name in result.metrics]
    names = names or [name for name in QUALITY if name in result.metrics][:1]
    return [result.metrics[name] for name in names]


def _broken_limit(metric: Metric) -> str | None:
    is_of_tokens = metric.name == "top1_agreement" and metric.unit == "tokens"
    limit = MIN_TOKEN_AGREEMENT if is_of_tokens else DAMAGE_LIMITS[metric.name]
    bound = f"{limit:.0%}" if metric.name == "top1_agreement" else f"{limit:g}"
    if style(metric.name).better == "higher":
        return f"{label(metric.name)} is below {bound}" if metric.value < limit else None
    return f"{label(metric.name)} is above {bound}" if metric.value > limit else None


def _lost_accuracy(metric: Metric) -> str | None:
    """Only a loss that chance does not explain: on a few questions, one answer is worth many points."""
    is_change = metric.name.partition(":")[0] == "accuracy_change"
    if is_change and metric.value < -MAX_ACCURACY_LOST and (metric.high or 0) < 0:
        return f"{label(metric.name)} is below {-100 * MAX_ACCURACY_LOST:g} points"
    return None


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
    if random_weights and result.variant != BASELINE and any(name in result.metrics for name in QUALITY):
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
