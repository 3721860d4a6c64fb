"""Brings the baseline to the device where both models do not fit there. A CPU would round otherwise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

import qplug


@contextlib.contextmanager
def baseline_in_place(subject: nn.Module, baseline: nn.Module) -> Iterator[None]:
    """Where the baseline waits on the CPU, it trades places with the subject meanwhile."""
    busy, waiting = qplug.model_device(subject), qplug.model_device(baseline)
    if busy == waiting or isinstance(subject, qplug.Session):
        yield
        return
    subject.to(waiting)
    try:
        baseline.to(busy)
        yield
    finally:
        baseline.to(waiting)
        subject.to(busy)
