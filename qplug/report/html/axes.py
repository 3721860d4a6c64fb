"""An axis of a chart, with ticks at round values."""

from __future__ import annotations

import math
from collections.abc import Sequence

_MAX_TICKS = 7
# Keeps the outermost points off the frame.
_MARGIN = 0.1


class Axis:
    """Maps the range of `values` to the pixels from `start` to `end`."""

    def __init__(self, values: Sequence[float], start: float, end: float, *, logarithmic: bool) -> None:
        self._start, self._end, self._logarithmic = start, end, logarithmic
        low, high = self._linear(min(values)), self._linear(max(values))
        # The least margin gives a range to a single value.
        least = 0.05 if logarithmic else max(0.01 * abs(high), 0.001)
        margin = max(_MARGIN * (high - low), least)
        self._low, self._high = low - margin, high + margin

    def place(self, value: float) -> float:
        share = (self._linear(value) - self._low) / (self._high - self._low)
        return self._start + share * (self._end - self._start)

    def ticks(self) -> list[float]:
        if not self._logarithmic:
            return _even_steps(self._low, self._high)
        low, high = 10**self._low, 10**self._high
        if high < 10 * low:
            return _even_steps(low, high)
        powers = range(math.floor(self._low), math.ceil(self._high) + 1)
        ticks = [
            tick for power in powers for digit in (1, 2, 5) if low <= (tick := digit * 10.0**power) <= high
        ]
        if len(ticks) > _MAX_TICKS:
            ticks = [tick for power in powers if low <= (tick := 10.0**power) <= high]
        return ticks[:: math.ceil(len(ticks) / _MAX_TICKS)]

    def _linear(self, value: float) -> float:
        return math.log10(value) if self._logarithmic else value


def _even_steps(low: float, high: float) -> list[float]:
    """The multiples of the least step of 1, 2 or 5 times a power of ten that gives no more than enough."""
    least = (high - low) / (_MAX_TICKS - 1)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
