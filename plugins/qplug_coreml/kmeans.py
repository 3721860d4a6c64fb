"""One-dimensional k-means on the histogram of 16-bit weights.

On a line every cluster is a run of neighbouring values, so a clustering is a set of cuts in the sorted
distinct values. Dynamic programming finds the best cuts exactly, but over tens of thousands of values it is
slow. Here it chooses among a few well-placed candidates for each cluster, which costs under 1% in error.
"""

from __future__ import annotations

import bisect

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Halves = NDArray[np.float16]
Doubles = NDArray[np.float64]
Cuts = NDArray[np.intp]

CANDIDATES_PER_CLUSTER = 8
MIN_CANDIDATES = 256

# Every FP16 bit pattern, ordered by value: negative numbers count down as their patterns count up.
_PATTERNS = np.concatenate([np.arange(0xFFFF, 0x7FFF, -1), np.arange(0x8000)]).astype(np.uint16)


class _Histogram:
    """Sorted distinct values, with prefix sums that give any run's mean and error in constant time."""

    def __init__(self, values: Doubles, counts: NDArray[np.intp]) -> None:
        self.values = values
        self._counts, self._sums, self._squares = (self._prefix(counts * values**power) for power in range(3))

    def _prefix(self, terms: Doubles) -> Doubles:
        # Summing outwards from zero keeps a huge negative outlier from drowning the small terms after it.
        zero = np.searchsorted(self.values, 0)
        return np.concatenate([-np.cumsum(terms[:zero][::-1])[::-1], [0], np.cumsum(terms[zero:])])

    def mean(self, start: Cuts, stop: Cuts) -> Doubles:
        return (self._sums[stop] - self._sums[start]) / (self._counts[stop] - self._counts[start])

    def error(self, start: Cuts, stop: Cuts) -> Doubles:
        sums = self._sums[stop] - self._sums[start]
        counts = self._counts[stop] - self._counts[start]
        return self._squares[stop] - self._squares[start] - sums**2 / np.maximum(counts, 1)


def cluster(weights: Halves, size: int) -> tuple[Halves, NDArray[np.uint8]]:
    """A sorted table of `size` <= 256 values, and each weight's index in it, shaped like `weights`.

    The weights must be finite. If they take at most `size` values, the table holds them exactly.
    """
    patterns = weights.view(np.uint16)
    counts = np.bincount(patterns.ravel(), minlength=len(_PATTERNS))
    present = _PATTERNS[counts[_PATTERNS] > 0]
    values = present.view(np.float16).astype(np.float64)
    centres = _find_centres(_Histogram(values, counts[present]), size).astype(np.float16)

    # Each weight takes the nearest entry of the rounded table, since that is what the package will hold.
    midpoints = (centres[:-1].astype(np.float64) + centres[1:]) / 2
    index_of_pattern = np.zeros(len(_PATTERNS), np.uint8)
    index_of_pattern[present] = np.searchsorted(midpoints, values)
    return np.pad(centres, (0, size - len(centres)), mode="edge"), index_of_pattern[patterns]


def _find_centres(histogram: _Histogram, size: int) -> Doubles:
    # Zero and minus zero are two patterns, but one value.
    distinct = histogram.values[np.diff(histogram.values, prepend=-np.inf) > 0]
    if len(distinct) <= size:
        return distinct
    candidates = _propose_cuts(histogram, max(CANDIDATES_PER_CLUSTER * size, MIN_CANDIDATES))
    cuts = _choose_cuts(histogram, candidates, size, _widest_span(histogram, candidates, size))
    return histogram.mean(cuts[:-1], cuts[1:])


def _propose_cuts(histogram: _Histogram, runs: int) -> Cuts:
    """Cuts into `runs` runs of about equal error, as the best clusters are. More runs only add cuts."""
    if len(histogram.values) <= runs:
        return np.arange(len(histogram.values) + 1)
    cuts = np.array([0, len(histogram.values)])
    while (missing := runs + 1 - len(cuts)) > 0:
        divisible = np.diff(cuts) > 1
        start, stop = cuts[:-1][divisible], cuts[1:][divisible]
        errors = histogram.error(start, stop).clip(min=0)
        # Halving a run divides its error by about eight, so these are all due before any half of theirs.
        due = np.count_nonzero(errors >= errors.max() / 8)
        worst = np.argsort(-errors, kind="stable")[: min(due, missing)]
        start, stop = start[worst], stop[worst]
        middles = np.searchsorted(histogram.values, histogram.mean(start, stop)).clip(start + 1, stop - 1)
        cuts = np.sort(np.concatenate([cuts, middles]))
    return cuts


def _widest_span(histogram: _Histogram, candidates: Cuts, size: int) -> int:
    """The most runs that a best cluster can cover: its error cannot exceed a whole rough clustering's."""
    rough = _propose_cuts(histogram, size)
    limit = histogram.error(rough[:-1], rough[1:]).clip(min=0).sum()

    def least_error(span: int) -> float:
        return float(histogram.error(candidates[:-span], candidates[span:]).min())

    return bisect.bisect_right(range(1, len(candidates)), limit, key=least_error)


def _choose_cuts(histogram: _Histogram, candidates: Cuts, size: int, span: int) -> Cuts:
    """The `size` + 1 candidates that give the least error, where no cluster covers more than `span` runs."""
    count = len(candidates)
    # costs[s, c] is the error of one cluster from candidate c - span + s to candidate c.
    starts = sliding_window_view(np.pad(candidates, (span, 0)), count)[:span]
    costs = histogram.error(starts, candidates)
    # best[k, span + c] is the least error of k clusters that end at candidate c. The padding is out of reach.
    best = np.full((size + 1, span + count), np.inf)
    best[0, span] = 0
    before = sliding_window_view(best, count, axis=1)[:, :span]
    for clusters in range(size):
        np.min(before[clusters] + costs, axis=0, out=best[clusters + 1, span:])

    chosen = [count - 1]
    for clusters in reversed(range(size)):
        end = chosen[-1]
        chosen.append(end - span + int(np.argmin(before[clusters, :, end] + costs[:, end])))
    return candidates[chosen[::-1]]
