"""What a search is asked for. Importing this imports no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

from qplug.errors import UsageError
from qplug.measure.metrics import LABELLED, size, style
from qplug.records import Metric

# A layer's effect on these follows from gradients.
LimitMetric = Literal["rel_error", "psnr_db", "kl"]
# These judge what comes of the outputs. Effects on them are taken to be in proportion.
TASK_METRICS = (
    *LABELLED,
    *(f"{name}_change" for name in LABELLED),
    *("top1_agreement", "cosine", "neighbour_overlap", "output_match"),
    *("chrf_to_baseline", "wer_to_baseline", "box_map_to_baseline"),
)
Objective = Literal["latency", "size", "decode"]
ClockName = Literal["eager", "device"]

# A mix is fitted to the limit, so on other inputs it would miss half of the time if it kept no distance.
MAX_LOAD = 0.9


@dataclass(frozen=True)
class Limit:
    """A bound on one metric of the report: a floor where higher is better, and else a ceiling.

    unchanged: what a model that equals the baseline scores by one of `TASK_METRICS`. Losses count from there.
    """

    metric: str
    value: float
    unchanged: float = 1

    @property
    def is_on_task(self) -> bool:
        return self.metric in TASK_METRICS

    @property
    def plugins(self) -> tuple[str, ...]:
        """The built-in metric plugins that measure it, each for its own kinds of model."""
        return ("language", "output") if self.metric in ("kl", "top1_agreement") else ("output",)

    def anchored(self, unchanged: Mapping[str, Metric]) -> Limit:
        """Count losses from the figures of a model that equals the baseline, or refuse the limit."""
        if self.metric not in unchanged:
            others = [name for name in (*TASK_METRICS, *get_args(LimitMetric)) if name in unchanged]
            raise UsageError(
                f"this model has no {self.metric} on this data; give --data that has the labels for it, "
                f"or limit one of {', '.join(others)}"
            )
        limit = replace(self, unchanged=unchanged[self.metric].value)
        if not limit.additive(limit.value):
            raise UsageError(
                f"the uncompressed model has {self.metric}={limit.unchanged:.4g}, so a limit of "
                f"{self.value:g} leaves no room for any loss; loosen it"
            )
        return limit

    def additive(self, value: float) -> float:
        """A value of the metric on the scale on which independent errors add up."""
        if self.metric == "psnr_db":
            return math.pow(10, -value / 10)
        if not self.is_on_task:
            return value * value if self.metric == "rel_error" else value
        lost = max(self._worse * (value - self.unchanged), 0) / (100 if "chrf" in self.metric else 1)
        # The chance that noise overturns an answer grows with its size, and it is variances that add.
        return 2 * lost if self.metric == "cosine" else lost**2

    def load(self, value: float) -> float:
        """The share of the limit that a value of the metric uses up. The limit holds up to 1."""
        return self.additive(value) / self.additive(self.value)

    def cautious_load(self, metrics: Mapping[str, Metric]) -> float:
        """The load with a margin for other inputs: a fixed one, or two standard errors if that is more."""
        if (measured := metrics.get(self.metric)) is None:
            return math.inf
        # What the baseline gets wrong as well is no doubt about the loss.
        doubt = 2 * (metrics.get(f"{self.metric}_change", measured).stderr or 0) * self._worse
        return max(self.load(measured.value) / MAX_LOAD, self.load(measured.value + doubt))

    @property
    def _worse(self) -> int:
        return -1 if style(self.metric).better == "higher" else 1


@dataclass(frozen=True)
class SizeLimit:
    """A ceiling on all of the written model's bytes, or on the mean bits of its compressed layers."""

    metric: Literal["disk_bytes", "bits_per_weight"]
    value: float

    plugins: ClassVar[tuple[str, ...]] = ()

    @property
    def is_on_bits(self) -> bool:
        return self.metric == "bits_per_weight"

    def refusal(self, smallest: float) -> str:
        """The smallest limit is rounded up, so that it can be typed as it is shown."""
        if self.is_on_bits:
            least = math.ceil(100 * smallest) / 100
            return f"--max-bits {self.value:g} cannot be met; the smallest that can is {least:g}"
        step = 10 ** max(0, len(str(math.ceil(smallest))) - 4)
        least = math.ceil(smallest / step) * step
        unit, scale = next(
            each for each in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if least >= each[1]
        )
        return (
            f"--max-size {size(self.value)} cannot be met; the smallest that can is {least / scale:g}{unit}"
        )


@dataclass(frozen=True)
class Goal:
    """`clock` is the one that the latency objective goes by. `None` means device time where there is any.

    export: the format to write in place of a checkpoint.
    """

    # A worker decodes the first kind that fits, and a `Limit` fits any metric's name.
    limit: SizeLimit | Limit
    objective: Objective
    clock: ClockName | None = None
    export: str | None = None

    @property
    def is_timed(self) -> bool:
        """Whether each variant is built and timed in torch, which says nothing of a size or of an export."""
        return isinstance(self.limit, Limit) and self.export is None
