"""Finds the quickest and the smallest of one shape's rows, in whichever runtime they ran."""

from __future__ import annotations

import math
from collections.abc import Sequence

from qplug.measure.judge import SLOWER_BELOW, deciding_quality
from qplug.measure.metrics import DECODE, DEVICE, EAGER, Clock, style
from qplug.measure.statistics import MIN_SAMPLES
from qplug.records import Metric
from qplug.report.columns import value
from qplug.results import BASELINE, Result
from qplug.runtime import TORCH

# The clock nearest to how a model is served comes first.
CLOCKS_IN_ORDER = (DECODE, DEVICE, EAGER)
# A model that keeps more of its bytes than this is not worth the change.
MAX_BYTES_KEPT = 0.9
# The range of a few timings is no 95% interval, so such a win must be this large in each of them.
_CLEAR_WIN = 1.1
# Two runtimes are not timed in turn, and a machine's speed drifts by about this much meanwhile.
_DRIFT = 1.05
_SAME_SIZE = 1.02


def is_reference(result: Result) -> bool:
    """Whether the row is one that others are compared with: a baseline, or an uncompressed export."""
    return result.variant == BASELINE or value(result, "disk_ratio") == 1


def reference_of(result: Result, results: Sequence[Result]) -> Result | None:
    def kind(row: Result) -> tuple[str, bool]:
        return row.runtime, "disk_ratio" in row.metrics

    return next((row for row in results if is_reference(row) and kind(row) == kind(result)), None)


def size_metric(results: Sequence[Result]) -> str:
    """Exported models have a size on disk only, and that is then the one size that all rows share."""
    has_exports = any("disk_ratio" in row.metrics or row.runtime != TORCH for row in results)
    return "disk_bytes" if has_exports else "weight_bytes"


def bytes_kept(result: Result, results: Sequence[Result], name: str) -> float | None:
    own, whole = value(result, name), value(reference_of(result, results), name)
    return own / whole if own and whole else None


def decoding_fault(result: Result, results: Sequence[Result]) -> str | None:
    """Say why a model that writes is no choice for speed, whatever it gains on a prompt."""
    if (speedup := value(result, DECODE.speedup)) is not None:
        return "decodes more slowly than the baseline" if speedup < SLOWER_BELOW else None
    return "its decoding was not timed" if value(reference_of(result, results), DECODE.time) else None


def served_time(result: Result) -> Metric | None:
    return next(
        (result.metrics[clock.time] for clock in CLOCKS_IN_ORDER if clock.time in result.metrics), None
    )


def quickest(usable: Sequence[Result], results: Sequence[Result]) -> list[Result]:
    """List the rows that tie for the highest speed, the one to ship first. Empty if none beats the baseline.

    Among several runtimes, the float model in any but torch may win too.
    """
    best = best_in_each_runtime(usable, results)
    leaders = [row for rows in best.values() for row in rows]
    if len(best) > 1:
        leaders = [row for row in leaders if not any(is_slower(row, other) for other in leaders)]
    if any(is_reference(row) and (row.runtime == TORCH or len(best) == 1) for row in leaders):
        return []
    return _in_order_of_merit(leaders, results)


def best_in_each_runtime(usable: Sequence[Result], results: Sequence[Result]) -> dict[str, list[Result]]:
    """Give each runtime's rows that tie for the highest speed, or else its baseline."""
    eligible = [row for row in usable if not is_reference(row) and not decoding_fault(row, results)]
    best = {row.runtime: [row] for row in usable if row.variant == BASELINE}
    for runtime in dict.fromkeys(row.runtime for row in eligible):
        if winners := _beating_their_baseline([row for row in eligible if row.runtime == runtime]):
            best[runtime] = _in_order_of_merit(winners, results)
    return best


def smallest(usable: Sequence[Result], results: Sequence[Result]) -> Result | None:
    def is_smaller(row: Result) -> bool:
        kept = bytes_kept(row, results, size_metric(results)) or bytes_kept(row, results, "weight_bytes")
        return (kept or 1) <= MAX_BYTES_KEPT

    return next(iter(_in_order_of_merit([row for row in usable if is_smaller(row)], results)), None)


def is_slower(result: Result, other: Result, clocks: Sequence[Clock] = CLOCKS_IN_ORDER) -> bool:
    """Whether the timings tell the two apart, and `other` is the quicker."""
    if result.runtime != other.runtime:
        own, rival = served_time(result), served_time(other)
        return bool(own and rival and _ends(own)[0] > _DRIFT * _ends(rival)[1])
    name = next(
        (each.speedup for each in clocks if each.speedup in result.metrics.keys() & other.metrics), None
    )
    return name is not None and _ends(result.metrics[name])[1] < _ends(other.metrics[name])[0]


def _beating_their_baseline(rows: Sequence[Result]) -> list[Result]:
    for clock in CLOCKS_IN_ORDER:
        if winners := [row for row in rows if _beats_the_noise(row, clock)]:
            return [row for row in winners if not any(is_slower(row, other, [clock]) for other in winners)]
    return []


def _beats_the_noise(result: Result, clock: Clock) -> bool:
    speedup = result.metrics.get(clock.speedup)
    if speedup is None or speedup.low is None:
        return False
    return speedup.low > (_CLEAR_WIN if 0 < len(speedup.samples) < MIN_SAMPLES else 1)


def _in_order_of_merit(rows: Sequence[Result], results: Sequence[Result]) -> list[Result]:
    """Put the smallest first. Among those of about its size, speed decides, and then the loss."""

    def size(row: Result) -> float:
        return value(row, size_metric(results)) or value(row, "weight_bytes") or math.inf

    level = [row for row in rows if size(row) <= _SAME_SIZE * min(map(size, rows))]

    def merit(row: Result) -> tuple[bool, bool, float, float]:
        if row not in level:
            return True, True, size(row), 0
        return False, any(is_slower(row, other) for other in level), _loss(row), size(row)

    return sorted(rows, key=merit)


def _loss(result: Result) -> float:
    """Rows that could be shipped share their deciding metric, since only damage makes another decide."""
    signs = (
        (metric, -1 if style(metric.name).better == "higher" else 1) for metric in deciding_quality(result)
    )
    return next((sign * metric.value for metric, sign in signs), math.inf)


def _ends(metric: Metric) -> tuple[float, float]:
    return (
        metric.value if metric.low is None else metric.low,
        metric.value if metric.high is None else metric.high,
    )
