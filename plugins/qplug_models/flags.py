"""What the kinds of workload have in common in their handling of the user's flags."""

from __future__ import annotations

from collections.abc import Iterable

import qplug


class NoInputsError(qplug.UsageError):
    """qplug cannot make inputs for a model, which can be compressed all the same."""


def unused_data(settings: qplug.Settings, reason: str) -> tuple[str, ...]:
    """A warning for each data flag that was given in vain. Not an error: a metric plugin may read it."""
    return unused(settings, ("data", "calibration"), reason)


def unused_shape(settings: qplug.Settings, reason: str) -> tuple[str, ...]:
    """A warning for each flag that should have shaped the timed call. The report lists them all the same."""
    names = ("batch", "seq_len", "height", "width", "frames", "components")
    return unused(settings, names, reason)


def unused(settings: qplug.Settings, names: Iterable[str], reason: str) -> tuple[str, ...]:
    given = (name for name in names if getattr(settings, name))
    return tuple(f"--{name.replace('_', '-')} was not used: {reason}" for name in given)
