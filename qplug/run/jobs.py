"""The jobs that need torch. The runner makes them without importing it, so each imports its work late."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from qplug.records import Settings
from qplug.run.events import Send
from qplug.run.grid import Grid
from qplug.run.inspection import Candidate


@dataclass(frozen=True)
class ModelSpec:
    """All that decides a workload. `None` stands for the default, which depends on the worker's machine."""

    ref: str | None
    device: str | None
    dtype: str | None
    settings: Settings
    plugins: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prepare:
    """Import what a later job will need."""

    variant: str | None = None
    model: ModelSpec | None = None

    def run(self, send: Send) -> None:
        from qplug.run.tasks import prepare

        prepare(self)


@dataclass(frozen=True)
class Measure:
    """Measure one row of a model: the baseline's if `candidate` is `None`.

    fingerprint: the baseline's, which the worker's own model must match.
    timed: false for a baseline that only exported variants follow, whose times torch has no part in.
    destination: the folder for an exporting variant's product.
    """

    model: ModelSpec
    candidate: Candidate | None
    metrics: tuple[str, ...]
    repeats: int | None
    reload: bool
    scratch: str
    fingerprint: Mapping[str, int] | None = None
    timed: bool = True
    destination: str = ""

    def run(self, send: Send) -> None:
        from qplug.run.tasks import measure

        measure(self, send)


@dataclass(frozen=True)
class Quantize:
    """Compress a model and save it in `out`. With `offload`, only one block at a time is on the device."""

    model: ModelSpec
    candidate: Candidate
    out: str
    scratch: str
    offload: bool

    def run(self, send: Send) -> None:
        from qplug.run.shipping import quantize_and_save

        quantize_and_save(self, send)


@dataclass(frozen=True)
class Bench:
    """Run one variant's whole grid."""

    grid: Grid
    variant: str
    device: str | None
    dtype: str | None
    seed: int
    repeats: int | None

    def run(self, send: Send) -> None:
        from qplug.run.tasks import bench

        bench(self, send)
