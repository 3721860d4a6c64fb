"""What the kinds of workload have in common in their handling of the user's flags."""

from __future__ import annotations

from collections.abc import Mapping

import qplug


def unused_data(settings: qplug.Settings, reason: str) -> tuple[str, ...]:
    """A warning for each data flag that was given in vain. Not an error: a metric plugin may read it."""
    return _unused({"--data": settings.data, "--calibration": settings.calibration}, reason)


def unused_shape(settings: qplug.Settings, reason: str) -> tuple[str, ...]:
    """A warning for each flag that should have shaped the timed call. The report lists them all the same."""
    return _unused({"--batch": settings.batch, "--seq-len": settings.seq_len}, reason)


def _unused(flags: Mapping[str, object], reason: str) -> tuple[str, ...]:
    return tuple(f"{flag} was not used: {reason}" for flag, value in flags.items() if value)
