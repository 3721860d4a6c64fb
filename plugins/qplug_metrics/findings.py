"""Picks the few inputs whose results changed most, for the report to show side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import qplug

Finding = qplug.Metric | qplug.ChangedInput | qplug.Skip

_SHOWN = 3
_WIDTH = 120
# The letters that are kept before the place where two long texts first differ.
_CONTEXT = 30


def most_changed(
    changes: Sequence[float], describe: Callable[[int], tuple[str, str, str, str | None]]
) -> list[qplug.ChangedInput]:
    """`changes` says how far each input's result moved, and is 0 where it did not.

    `describe` gives an input, the baseline's result, the subject's, and the right one if that is known.
    """
    found = []
    for index in sorted(range(len(changes)), key=lambda index: -changes[index])[:_SHOWN]:
        name, theirs, ours, expected = describe(index)
        if changes[index] > 0 and theirs != ours:
            alike = next(at for at in range(len(ours) + 1) if theirs[at : at + 1] != ours[at : at + 1])
            start = max(alike - _CONTEXT, 0) if alike > _WIDTH - _CONTEXT else 0
            results = (clipped(theirs, start), clipped(ours, start), expected and clipped(expected, start))
            found.append(qplug.ChangedInput(clipped(name), *results))
    return found


def clipped(text: str, start: int = 0, width: int = _WIDTH) -> str:
    return "…" * (start > 0) + text[start : start + width] + "…" * (len(text) > start + width)
