"""What a comparison found: the records behind `report.json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from qplug.json_format import Count, Number, TextOrNumber
from qplug.records import ChangedInput, Metric
from qplug.runtime import TORCH

BASELINE = "baseline"

Status = Literal["ok", "skipped", "failed"]
ReportKind = Literal["run", "linear", "bsr", "matvec"]
Case = Mapping[str, TextOrNumber]


def _named(metrics: Any) -> Any:
    """A file gives each metric's name once, as its key."""
    if not isinstance(metrics, dict):
        return metrics
    return {name: {"name": name} | each if isinstance(each, dict) else each for name, each in metrics.items()}


@dataclass(frozen=True)
class LayerCounts:
    """How many layers a variant compressed, and how many it left alone for each reason."""

    quantized: Count
    skipped: Mapping[str, Count] = field(default_factory=dict)


@dataclass(frozen=True)
class Generation:
    """What a language model wrote after a prompt."""

    prompt: str
    text: str


@dataclass(frozen=True)
class Result:
    """One row. `absent` maps an unmeasured metric's name to the reason.

    `case` is set in benchmarks, and in a run at several shapes. `command` makes the model that was measured.
    `notes` say what a backend settled for itself, such as the way it pruned. `left_bytes` accounts for every
    parameter that was not compressed, by reason. `environment` and `workload` are set, in whole, where they
    differ from the report's. `runtime` is where the row ran. `changed_inputs` are the few whose results lie
    furthest from the baseline's.
    """

    variant: str
    status: Status
    reason: str | None = None
    implementation: str | None = None
    layers: LayerCounts | None = None
    metrics: Annotated[Mapping[str, Metric], BeforeValidator(_named)] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    absent: Mapping[str, str] = field(default_factory=dict)
    case: Case | None = None
    notes: tuple[str, ...] = ()
    left_bytes: Mapping[str, Count] = field(default_factory=dict)
    environment: Mapping[str, Any] | None = None
    workload: Mapping[str, Any] | None = None
    command: str | None = None
    generations: tuple[Generation, ...] = ()
    runtime: str = TORCH
    changed_inputs: tuple[ChangedInput, ...] = ()


@dataclass(frozen=True)
class LayerError:
    """The estimated `share` of a variant's squared error that one layer causes, and what that layer got."""

    layer: str
    variant: str
    share: Number
    chosen: str


@dataclass(frozen=True)
class Tuning:
    """What `qplug tune` was asked for and what it found. `chosen` names the row of the saved model.

    `attempts` has a sentence for each whole model that was tried.
    """

    objective: str
    metric: str
    limit: Number
    chosen: str
    recipe: Mapping[str, str]
    worst_layers: tuple[LayerError, ...] = ()
    attempts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """All rows of one command, with the machine and the workload that they hold for."""

    environment: Mapping[str, Any]
    workload: Mapping[str, Any]
    results: tuple[Result, ...]
    kind: ReportKind = "run"
    warnings: tuple[str, ...] = ()
    tuning: Tuning | None = None

    def __str__(self) -> str:
        """The table that the command line prints."""
        # The writers import these records.
        from qplug.report import render

        return render(self).rstrip()
