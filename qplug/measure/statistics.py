"""Medians and their intervals. Timings have long tails, so nothing here assumes a distribution."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from qplug.records import Metric

# With fewer samples than this, even their whole range covers the median less often than 95% of the time.
MIN_SAMPLES = 6
# Two copies of one model differ by about this share for a whole run, with where their memory happens to lie.
# Every round has the same error, so the spread of the rounds does not show it.
_RATIO_MARGIN = 0.01


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The narrowest pair of order statistics that covers the median 95% of the time, or else the range."""
    ordered = sorted(samples)
    count = len(ordered)
    # The number of samples below the true median is binomial, and each tail may hold 1/40 of it.
    dropped, tail = 0, 1
    while 40 * (tail := tail + math.comb(count, dropped + 1)) <= 2**count:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]


def relative_width(samples: Sequence[float]) -> float:
    low, high = median_interval(samples)
    return (high - low) / statistics.median(samples)


def median_metric(name: str, samples: Sequence[float], unit: str) -> Metric:
    """The median with its samples and, if there are several, its interval. Ratios have the unit "x"."""
    if len(samples) == 1:
        return Metric(name, samples[0], unit, samples=tuple(samples))
    low, high = median_interval(samples)
    if unit == "x":
        low, high = low / (1 + _RATIO_MARGIN), high * (1 + _RATIO_MARGIN)
    return Metric(name, statistics.median(samples), unit, low, high, samples=tuple(samples))


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Round by round. Samples taken side by side share the machine's mood, which their ratio cancels."""
    return [above / below for above, below in zip(numerators, denominators, strict=False)]
