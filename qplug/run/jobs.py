"""The jobs of `run` and `quantize`, and what they find out. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qplug.records import Settings
from qplug.results import Case
from qplug.run.inspection import Candidate
from qplug.runtime import Runtime


@dataclass(frozen=True)
class ModelSpec:
    """All that decides a workload. `None` stands for the default, which depends on the worker's machine."""

    ref: str | None
    device: str | None
    dtype: str | None
    settings: Settings
    plugins: tuple[str, ...] = ()

    def with_settings(self, changes: Mapping[str, Any]) -> ModelSpec:
        return replace(self, settings=replace(self.settings, **changes))


@dataclass(frozen=True)
class Prepare:
    """Import what a later job will need."""

    variant: str | None = None
    model: ModelSpec | None = None


@dataclass(frozen=True)
class FindModel:
    """Fail as a wrong call if this machine cannot get at the model. Nothing is built."""

    model: ModelSpec


@dataclass(frozen=True)
class Measure:
    """Measure one row of a model: the baseline's if `candidate` is `None`.

    fingerprint: the baseline's, which the worker's own model must match.
    timed: false for a baseline that only exported variants follow, whose times torch has no part in.
    destination: the folder for an exporting variant's product.
    shapes: the values of `batch` and `seq_len` for each row, where there are several. `model` has the first.
    runtimes: the run's others, by name. All rows score the same tokens, so these concern torch's too.
    against: for the baseline, where each model of `--against` is, by its name as typed.
    in_torch: whether torch is one of the run's runtimes.
    needs_makeup: whether qplug is to choose torch's variants, by what the model is made of.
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
    shapes: tuple[Case, ...] = ()
    runtimes: Mapping[str, Runtime] = field(default_factory=dict)
    against: Mapping[str, str] = field(default_factory=dict)
    in_torch: bool = True
    needs_makeup: bool = False


@dataclass(frozen=True)
class NextShape:
    """The rows that the worker sends from now on are for this one of its job's `shapes`."""

    index: int


@dataclass(frozen=True)
class Quantize:
    """Compress a model and save it in `out`. With `offload`, only one block at a time is on the device.

    format: the export format to write, or `None` for a checkpoint.
    helpers: how many other devices take the `Errand`s that the job sends, each as a `RoundExperts`.
    is_measured: whether the worker goes on to score and time the file, so that it needs no KL of its own.
    """

    model: ModelSpec
    candidate: Candidate
    out: str
    scratch: str
    offload: bool
    format: str | None = None
    helpers: int = 0
    is_measured: bool = False


@dataclass(frozen=True)
class RoundExperts:
    """Replace the weights and statistics in a file with the compressed layers."""

    file: str
    device: str | None


@dataclass(frozen=True)
class MeasureInRuntime:
    """Measure one row in another runtime, beside the float model there.

    export: writes the variant. It is `None` for the float model's own row, and for someone else's model.
    """

    measure: Measure
    candidate: Candidate
    float_export: Quantize
    export: Quantize | None

    @property
    def runtime(self) -> Runtime:
        return self.measure.runtimes[self.candidate.runtime]


@dataclass(frozen=True)
class Facts:
    """Holds the machine and the model as a worker found them.

    cast: the model's dtype, unless it kept its own.
    embedding_share: the share of its bytes in embedding tables and output heads.
    convolution_share: the share in the 2-D convolutions that a backend may take.
    long_attention: the widths of the heads that attend over long sequences, where a kernel could round them.
    against: for each model of `--against`, the runtimes that run it.
    """

    environment: Mapping[str, Any]
    workload: Mapping[str, Any]
    warnings: tuple[str, ...] = ()
    fingerprint: Mapping[str, int] | None = None
    cast: str | None = None
    measuring_flags: tuple[str, ...] = ()
    embedding_share: float = 0.0
    convolution_share: float = 0.0
    long_attention: tuple[int, ...] = ()
    against: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
