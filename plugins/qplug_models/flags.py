"""What the kinds of workload have in common in their handling of the user's flags."""

from __future__ import annotations

import qplug


def unused_data(settings: qplug.Settings, reason: str) -> tuple[str, ...]:
    """A warning for each data flag that was given in vain. Not an error: a metric plugin may read it."""
    given = {"--data": settings.data, "--calibration": settings.calibration}
    return tuple(f"{flag} was not used: {reason}" for flag, path in given.items() if path)
