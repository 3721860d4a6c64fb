"""Collects the figures of one row of the report while it is being measured."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import nn

from qplug.compress.coverage import float_embedding_bytes, measure_coverage
from qplug.compress.summary import Summary
from qplug.errors import PluginError
from qplug.layers.label import compressed_layers
from qplug.measure.judge import DAMAGE_LIMITS, NO_SMALLER, judge
from qplug.measure.memory import bits_per_weight, stored_bytes
from qplug.measure.metrics import EAGER, LABELLED, Clock
from qplug.measure.statistics import median_metric, ratios
from qplug.records import ChangedInput, Metric, Skip
from qplug.results import Case, Generation, LayerCounts, Result

Finding = Metric | ChangedInput | Skip

# Many plugins might give a metric such a name, so one that gives way can be replaced here without a fault.
_COMMON_NAMES = {*LABELLED, *DAMAGE_LIMITS, "output_match"} - {"rel_error", "psnr_db", "image_psnr_db"}
_MOSTLY_EMBEDDINGS = (
    "float embeddings are most of the file; the option embeddings=true compresses them, if the format allows"
)


@dataclass
class Row:
    variant: str
    implementation: str | None = None
    layers: LayerCounts | None = None
    case: Case | None = None
    random_weights: bool = False
    metrics: dict[str, Metric] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_bytes: dict[str, int] = field(default_factory=dict)
    original_bytes: int | None = None
    generations: tuple[Generation, ...] = ()
    changed_inputs: list[ChangedInput] = field(default_factory=list)
    replaceable: set[str] = field(default_factory=set)

    def add(self, *metrics: Metric) -> None:
        self.metrics.update((metric.name, metric) for metric in metrics)

    def add_foreign(self, found: Finding | Iterable[Finding] | None, *, gives_way: bool = False) -> None:
        """Add what a plugin returned, all or nothing. Tensors and NumPy's numbers become plain ones."""
        listed = list(found) if isinstance(found, Iterable) else [] if found is None else [found]
        plain = [_plain(each) for each in listed if not isinstance(each, ChangedInput | Skip)]
        if gives_way:
            plain = [metric for metric in plain if metric.name not in _COMMON_NAMES & self.metrics.keys()]
        names = {metric.name for metric in plain}
        if taken := (names & self.metrics.keys()) - self.replaceable:
            raise PluginError(f"the row already has a metric {min(taken)!r}; give this one another name")
        self.replaceable = (
            self.replaceable | (names & _COMMON_NAMES) if gives_way else self.replaceable - names
        )
        self.add(*plain)
        self.changed_inputs += [each for each in listed if isinstance(each, ChangedInput)]
        self.warnings += [each.reason for each in listed if isinstance(each, Skip)]

    def add_times(
        self, clock: Clock, times: Sequence[float], baseline: Sequence[float] | None = None
    ) -> None:
        """`baseline` holds the samples that were taken in turn with `times`."""
        self.add(median_metric(clock.time, times, "ms"))
        if clock is EAGER:
            self.add(Metric("latency_min_ms", min(times), "ms"))
        if baseline is not None:
            self.add(median_metric(clock.baseline_time, baseline, "ms"))
            self.add(median_metric(clock.speedup, ratios(baseline, times), "x"))

    def name_implementation(self, name: str | None, compiled: bool = False) -> None:
        """`name` is `None` for a model without compressed layers."""
        self.implementation = (name or "torch") + (", compiled" if compiled else "")

    def add_summary(self, summary: Summary) -> None:
        self.layers = summary.counts()
        self.left_bytes, self.original_bytes = summary.left_bytes, summary.original_bytes
        self.add(Metric("coverage", summary.coverage))
        self.warnings += summary.warnings
        self.notes += summary.notes
        if summary.calibration_source:
            self.notes.append(f"calibrated on {summary.calibration_source}")

    def add_bits_per_weight(self, model: nn.Module) -> None:
        """Add the bits for each weight, and say how much of the model they hold for."""
        self.add(Metric("coverage", measure_coverage(model, {}).share))
        layers = list(compressed_layers(model))
        if layers and float_embedding_bytes(model) > stored_bytes(model) / 2:
            self.warnings.append(_MOSTLY_EMBEDDINGS)
        if weights := sum(math.prod(label.shape) for _, _, label in layers):
            self.add(Metric("bits_per_weight", bits_per_weight((layer for _, layer, _ in layers), weights)))

    def result(self) -> Result:
        # The summary knows what is stored. The row also knows the copies that are made to run it.
        held = self.metrics.get("weight_bytes")
        no_smaller = held and self.original_bytes and held.value >= self.original_bytes
        result = Result(
            self.variant,
            "ok",
            implementation=self.implementation,
            layers=self.layers,
            metrics=dict(self.metrics),
            warnings=(*self.warnings, *([NO_SMALLER] if no_smaller else [])),
            absent=dict(self.absent),
            case=self.case,
            notes=tuple(self.notes),
            left_bytes=dict(self.left_bytes),
            generations=self.generations,
            changed_inputs=tuple(self.changed_inputs),
        )
        return judge(result, random_weights=self.random_weights)


def unchanged(variant: str, summary: Summary, case: Case | None = None) -> Result:
    """Make the row of a variant that changed no layer. Timing it would only give a false 1.00x."""
    *others, reason = summary.warnings
    return Result(
        variant,
        "skipped",
        reason,
        layers=summary.counts(),
        warnings=tuple(others),
        case=case,
        left_bytes=summary.left_bytes,
    )


def _plain(metric: object) -> Metric:
    if not isinstance(metric, Metric):
        raise PluginError(f"it must return qplug.Metric objects, not {type(metric).__name__}")
    value = metric.value if isinstance(metric.value, int) else float(metric.value)
    low, high, stderr = (
        None if end is None else float(end) for end in (metric.low, metric.high, metric.stderr)
    )
    samples, count = tuple(map(float, metric.samples)), metric.count and int(metric.count)
    # The unary plus makes a number of a bool.
    return Metric(
        str(metric.name), +value, str(metric.unit), low, high, stderr, samples, bool(metric.simulated), count
    )
