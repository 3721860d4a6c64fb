"""What `qplug.quantize` asks of a place that keeps finished layers beyond the process."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import nn

from qplug.compress.replace import PlannedVariant
from qplug.compress.walk import Site
from qplug.records import Skip

# What calibration failed to give a layer: any input, enough different ones, or its drift.
Lack = Literal["inputs", "samples", "drift"]


class Outcome(NamedTuple):
    result: nn.Module | Skip
    lack: Lack | None = None


class Journal(Protocol):
    """It may move the tensors of the layers that it is given to files, so it decides where they all lie."""

    @property
    def finished(self) -> Collection[str]:
        """The layers that an earlier run finished."""

    def open(self, model: nn.Module, work: Mapping[str, PlannedVariant], batches: Sequence[Any]) -> None:
        """Find the layers that were finished with these very weights, plans and data."""

    def restore(self, site: Site) -> Outcome:
        """Rebuild one of `finished`, for `site.put`."""

    def add(self, outcomes: Mapping[str, Outcome]) -> None:
        """Take a batch of layers that are now in the model, restored ones too."""
