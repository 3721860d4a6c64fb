"""Measures the rows of one workload. Workers and `qplug.compare` both do it here."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from qplug.compress.calibration.source import calibration_for
from qplug.compress.summary import Summary, implementation_of
from qplug.compress.walk import find_layers
from qplug.errors import one_line
from qplug.layers.label import compressed_layers
from qplug.measure.capture import Call, CaptureError
from qplug.measure.clocks import Effort, Samples, refuse_slow_replays, time_device, time_eager
from qplug.measure.memory import call_peak_bytes, held_bytes
from qplug.measure.metrics import DECODE, DEVICE, EAGER
from qplug.measure.outputs import output_metrics, tensors_in
from qplug.records import Calibration, Metric, Settings, Workload
from qplug.registry import Plugin
from qplug.results import BASELINE, LayerCounts, Result
from qplug.run.compressing import compiled, compress, recovery_for, wants_compiling
from qplug.run.decode_timing import DecodingMeter, can_decode, eager_rate
from qplug.run.inspection import Candidate
from qplug.run.placement import Placement, refusing_calls_to
from qplug.run.reloading import measure_reload
from qplug.run.row import Row, unchanged
from qplug.run.scoring import Scorer, check_settings
from qplug.run.writing_samples import write_samples
from qplug.workers.events import Send, Stage

_APART = "it does not fit on the GPU beside the baseline, so their timings were not interleaved"


@dataclass(frozen=True)
class Compressed:
    """Holds a variant's model, which is `placement.subject`, and its row so far."""

    candidate: Candidate
    placement: Placement
    started_row: Row
    summary: Summary


class ModelMeter(Scorer):
    """Measures models in torch on one workload."""

    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        device: torch.device,
        metric_plugins: Sequence[Plugin],
        *,
        repeats: int | None = None,
        scratch: Path | None = None,
        send: Send = lambda event: None,
        decoding: bool = True,
        generations: bool = True,
    ) -> None:
        """With a `scratch` folder, rows also get the figures of saving and reloading.

        With `decoding`, a language model's steps are timed in turn with the baseline's. With `generations`,
        it also writes alone, which gives `decode_tokens_per_s` and, with a tokenizer, samples of text.

        `send` hears of each stage, and gets a draft of the row before each step that might bring the process
        down when the row is already good.
        """
        super().__init__(workload, settings, device, metric_plugins, send)
        self._effort = Effort.on(device, repeats)
        self._scratch = scratch
        self._decodes = decoding and can_decode(workload)
        self._writes = generations and can_decode(workload)

    def baseline(self) -> Result:
        check_settings(self._metric_plugins, self._workload, self._settings)
        row = row_as_given(BASELINE, self._workload.model)
        if next(tensors_in(self._reference), None) is None:
            row.warnings.append("the model's output holds no tensor, so errors cannot be measured")
        return self.measure(row, self._workload.model)

    def variant(self, candidate: Candidate) -> Result:
        """Compress a copy of the baseline, and measure it."""
        with self.compressed(candidate, self.call_bytes()) as model:
            return self.measure_compressed(model)

    @torch.no_grad()
    def call_bytes(self) -> int:
        """Return what a call needs of a GPU's memory, beside the weights."""
        if self._device.type != "cuda":
            return 0
        return call_peak_bytes(self._call(self._workload.model), self._device) or 0

    @contextlib.contextmanager
    def compressed(self, candidate: Candidate, call_bytes: int) -> Iterator[Compressed]:
        """Yield a compressed copy of the baseline. The baseline may be off the device meanwhile."""
        placement = Placement(self._workload.model, self._device, call_bytes)

        def calibration() -> Calibration:
            with placement.baseline_before_changes():
                return calibration_for(self._workload, self._settings)

        try:
            with torch.no_grad():
                row, summary = compress(
                    placement.subject,
                    candidate,
                    calibration,
                    self._send,
                    random_weights=self._workload.random_weights,
                    recovery=recovery_for(self._workload, self._settings),
                )
            placement.reunite()
            yield Compressed(candidate, placement, row, summary)
        finally:
            placement.restore_baseline()

    def measure_compressed(self, model: Compressed) -> Result:
        if not model.summary.quantized:
            return unchanged(model.candidate.name, model.summary)
        row, placement = copy.deepcopy(model.started_row), model.placement
        return self.measure(
            row, placement.subject, compile=wants_compiling(model.candidate), placement=placement
        )

    @torch.no_grad()
    def measure(
        self, row: Row, subject: nn.Module, *, compile: bool = False, placement: Placement | None = None
    ) -> Result:
        """Complete the row of a model on the device. Without a `placement`, the baseline is there too."""
        row.random_weights = self._workload.random_weights
        runnable = compiled(subject) if compile else subject
        if subject is not self._workload.model:
            self._first_call(row, runnable)
        if placement and not placement.together:
            row.warnings.append(_APART)

        self._send(Stage("timing"))
        eager = functools.partial(time_eager, device=self._device, effort=self._effort)
        eager_samples = self._time(eager, runnable, placement)
        row.add_times(EAGER, *eager_samples)
        row.name_implementation(implementation_of(subject), compile)
        self._add_memory(row, subject, runnable)
        self.add_plugin_metrics(row, runnable)

        if self._writes:
            self._send(row.result())
            self._send(Stage("writing samples"))
            with _absent_on_failure(row, "decode_tokens_per_s"):
                row.add(eager_rate(self._workload, subject))
            if "tokenizer" in self._workload.companions:
                with _absent_on_failure(row, "generations"):
                    row.generations = write_samples(subject, self._workload, self._settings)
        if self._scratch is not None:
            self._send(row.result())
            self._send(Stage("saving and reloading"))
            measure_reload(row, subject, self._workload.model, self._device, self._scratch)
        # A capture that fails can leave CUDA unusable, so it comes last.
        if self._device.type == "cuda":
            self._send(row.result())
            self._send(Stage("timing under graph replay"))
            self._add_device_time(row, runnable, placement, eager_samples)
        if self._decodes:
            self._send(row.result())
            self._send(Stage("timing generation"))
            self._add_decoding(row, subject, placement)
            # A language model runs its fused steps only when it decodes.
            row.name_implementation(implementation_of(subject), compile)
        return row.result()

    def _first_call(self, row: Row, subject: nn.Module) -> None:
        self._send(Stage("making the first call"))
        with refusing_calls_to(self._workload.model):
            start = time.perf_counter()
            output = self._output(subject)
            row.add(Metric("first_call_s", time.perf_counter() - start, "s"))
        # An output of another shape raises here and fails the row. In a metric plugin it would only warn.
        output_metrics(output, self._reference)

    def _time(
        self, clock: Callable[[Sequence[Call]], Samples], subject: nn.Module, placement: Placement | None
    ) -> Samples:
        return self._in_turn(
            lambda models: clock([self._call(model) for model in models]), subject, placement
        )

    def _in_turn(
        self, clock: Callable[[Sequence[nn.Module]], Samples], subject: nn.Module, placement: Placement | None
    ) -> Samples:
        """Return the subject's samples, and then the baseline's unless they are one and the same."""
        baseline = self._workload.model
        if subject is baseline:
            return clock([baseline])
        if placement is None or placement.together:
            return clock([subject, baseline])
        with placement.baseline_in_place():
            baseline_samples = clock([baseline])
        return clock([subject]) + baseline_samples

    def _add_memory(self, row: Row, subject: nn.Module, runnable: nn.Module) -> None:
        weights = held_bytes(subject)
        row.add(Metric("weight_bytes", weights, "B"))
        row.add_bits_per_weight(subject)
        # Counted up from the subject's own bytes, so the baseline and the companions have no part in it.
        added = call_peak_bytes(self._call(runnable), self._device)
        if added is None:
            row.absent["peak_memory_bytes"] = "torch cannot report it here"
        else:
            row.add(Metric("peak_memory_bytes", weights + added, "B"))

    def _add_device_time(
        self, row: Row, subject: nn.Module, placement: Placement | None, eager_samples: Samples
    ) -> None:
        def clock(calls: Sequence[Call]) -> Samples:
            rotations = [[call] for call in calls]
            return time_device(rotations, self._device, self._effort, row.metrics[EAGER.time].value)

        try:
            samples = self._time(clock, subject, placement)
            refuse_slow_replays(samples, eager_samples)
            row.add_times(DEVICE, *samples)
        except CaptureError as error:
            row.absent[DEVICE.time] = str(error)

    def _add_decoding(self, row: Row, subject: nn.Module, placement: Placement | None) -> None:
        graphs = self._device.type == "cuda"
        with _absent_on_failure(row, "graphed_tokens_per_s" if graphs else DECODE.time):
            meter = DecodingMeter(self._workload, subject, self._effort, graphs=graphs)
            meter.add_to(row, self._in_turn(meter.time, subject, placement))


def row_as_given(name: str, model: nn.Module) -> Row:
    """Start the row of a model that this run did not compress."""
    row = Row(name)
    if compressed := len(list(compressed_layers(model))):
        others = len(find_layers(model)) - compressed
        row.layers = LayerCounts(
            compressed, {"not compressed in the model as given": others} if others else {}
        )
    return row


@contextlib.contextmanager
def _absent_on_failure(row: Row, name: str) -> Iterator[None]:
    """A model that cannot generate keeps its row, which says why it lacks the figure `name`."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        row.absent[name] = f"generate() failed: {one_line(error)}"
