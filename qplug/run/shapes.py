"""Measures one model at several values of `--batch` and `--seq-len`, and compresses it only once."""

from __future__ import annotations

import copy
import functools
import gc
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from qplug.errors import UsageError, one_line
from qplug.measure.fingerprint import weights_fingerprint
from qplug.records import Settings, Workload
from qplug.results import Result
from qplug.run.inspection import Candidate
from qplug.run.jobs import NextShape
from qplug.run.measure_model import ModelMeter
from qplug.run.row import Row
from qplug.workers.events import Send

# No shape changes these, so they are measured at the first.
_SAME_AT_EVERY_SHAPE = ("disk_bytes", "load_s")


@dataclass(frozen=True)
class ShapeInputs:
    """What a model plugin built for a further shape, without the model, of which one copy is enough."""

    workload: Workload
    settings: Settings
    weights: Mapping[str, int]

    @classmethod
    def of(cls, workload: Workload, settings: Settings) -> ShapeInputs:
        hollow = replace(workload, model=nn.Identity(), calibration=None, companions={})
        return cls(hollow, settings, weights_fingerprint(workload.model))

    def for_model_of(self, first: Workload) -> Workload:
        if weights_fingerprint(first.model) != self.weights:
            raise UsageError("the model's weights depend on --batch or --seq-len; run each shape on its own")
        return replace(self.workload, model=first.model, companions=first.companions)


def measure_baseline(first: ModelMeter, others: Sequence[Callable[[], ModelMeter]], send: Send) -> None:
    """`others` make the further shapes' meters, which runs the model and so may fail."""
    send(result := first.baseline())
    measure_further(result, [functools.partial(_baseline, make) for make in others], send)


def _baseline(make: Callable[[], ModelMeter]) -> Result:
    return make().baseline()


def measure_variant(candidate: Candidate, meters: Sequence[ModelMeter], send: Send) -> None:
    first, *others = meters
    with first.compressed(candidate, max(meter.call_bytes() for meter in meters)) as model:
        send(result := first.measure_compressed(model))
        measure_further(
            result, [functools.partial(meter.measure_compressed, model) for meter in others], send
        )


def measure_given(started: Row, model: nn.Module, meters: Sequence[ModelMeter], send: Send) -> None:
    first, *others = (functools.partial(meter.measure, copy.deepcopy(started), model) for meter in meters)
    send(result := first())
    measure_further(result, others, send)


def measure_further(first: Result, steps: Sequence[Callable[[], Result]], send: Send) -> None:
    """A shape that fails, as for want of memory, costs only its own row."""
    shared = {name: first.metrics[name] for name in _SAME_AT_EVERY_SHAPE if name in first.metrics}
    for index, measure in enumerate(steps, start=1):
        send(NextShape(index))
        gc.collect()
        try:
            result = measure()
        except Exception as error:
            traceback.print_exc()
            send(Result(first.variant, "failed", one_line(error)))
        else:
            send(replace(result, metrics={**result.metrics, **shared}))
