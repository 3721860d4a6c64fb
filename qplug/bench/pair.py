"""Times one compressed layer against its float form."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from dataclasses import dataclass, replace

import psutil
import torch
from torch import Tensor, nn

from qplug.bench.grid import GridCell
from qplug.bench.layers import BenchLayer
from qplug.compress.quantize import quantize
from qplug.compress.summary import Summary
from qplug.measure.capture import Call, CaptureError, capture
from qplug.measure.clocks import Effort, time_device, time_eager, time_host
from qplug.measure.memory import bits_per_weight, held_bytes, stored_bytes
from qplug.measure.metrics import DEVICE, EAGER
from qplug.measure.outputs import output_metrics
from qplug.measure.statistics import median_metric, ratios
from qplug.records import Metric
from qplug.results import BASELINE, Result
from qplug.run.compressing import compiled, quiet_about_no_change
from qplug.run.row import Row, unchanged
from qplug.variants.resolve import ResolvedVariant

# Up to this many rows a layer's time is that of reading its weights. In a real model the other layers push
# those out of L2 between calls, so here the calls rotate through copies that fill L2 several times over.
_ROTATED_ROWS = 128
_L2_FILLS = 3
_MAX_COPIES = 4096
# Two right ways to multiply the same weights differ by about one rounding of the output.
_EXACT_ROUNDINGS = 4


@dataclass
class _Contender:
    """Holds a layer, and the copies of it that have been needed so far."""

    layer: nn.Module
    compile: bool = False

    def __post_init__(self) -> None:
        self.runnables = [self._runnable(self.layer)]

    def rotation(self, count: int) -> list[nn.Module]:
        while len(self.runnables) < count:
            self.runnables.append(self._runnable(copy.deepcopy(self.layer)))
        return self.runnables[:count]

    def _runnable(self, layer: nn.Module) -> nn.Module:
        return compiled(layer) if self.compile else layer


class Pair:
    """A float layer and the variant's form of it serve all cells that differ only in their rows."""

    def __init__(self, name: str, variant: ResolvedVariant, layer: BenchLayer) -> None:
        self.layer = layer
        self._name = name
        self._backend = variant.plugin.name
        self._summary: Summary | None = None
        subject = layer.subject
        if subject is None:
            holder = nn.Sequential(copy.deepcopy(layer.baseline))
            with quiet_about_no_change():
                self._summary = quantize(holder, variant, random_weights=True)
            subject = holder[0]
        self._subject = _Contender(subject, variant.core.compile)
        self._baseline = _Contender(layer.baseline)

    def measure(self, cell: GridCell, seed: int, effort: Effort) -> list[Result]:
        case = {**cell.case, **self.layer.case}
        if self._summary and not self._summary.quantized:
            return [unchanged(self._name, self._summary, case)]
        if self._subject.compile:
            # Each shape gets a compilation of its own: after a few, torch would silently stop compiling.
            torch.compiler.reset()
        input = self._input(cell.rows, seed)
        row, baseline = Row(self._name, case=case), Row(BASELINE, "torch", case=case)
        if self._summary:
            row.add_summary(self._summary)
        calls = [functools.partial(each.runnables[0], input) for each in (self._subject, self._baseline)]
        row.add(*output_metrics(calls[0](), calls[1]()))
        implementation = getattr(self._subject.layer, "qplug_implementation", self._backend)
        row.name_implementation(str(implementation), self._subject.compile)
        if self.layer.exact and not _is_rounding(row, input.dtype):
            reason = "its output differs from the float layer's on the same weights by more than rounding"
            return [replace(row.result(), status="failed", reason=reason)]

        ours, theirs = time_eager(calls, input.device, effort)
        row.add_times(EAGER, ours, theirs)
        baseline.add_times(EAGER, theirs)
        if input.is_cuda:
            ours, theirs = ([1e3 * ms for ms in taken] for taken in time_host(calls, input.device, effort))
            row.add(
                median_metric("host_us", ours, "us"), median_metric("host_ratio", ratios(ours, theirs), "x")
            )
            baseline.add(median_metric("host_us", theirs, "us"))
            self._add_device_times(row, baseline, input, effort)
        self._add_rates(row, self._subject.layer, input)
        self._add_rates(baseline, self._baseline.layer, input)
        return [baseline.result(), row.result()]

    def _input(self, rows: tuple[int, ...], seed: int) -> Tensor:
        weight = self.layer.baseline.weight
        n, k = weight.shape
        # The input and two outputs, twice over. The kernel would sooner kill this process than refuse them.
        needed = 2 * math.prod(rows) * (k + 2 * n) * weight.element_size()
        if weight.is_cpu and needed > psutil.virtual_memory().available:
            raise MemoryError
        generator = torch.Generator(weight.device).manual_seed(seed + 1)
        return torch.randn((*rows, k), generator=generator, device=weight.device, dtype=weight.dtype)

    def _add_device_times(self, row: Row, baseline: Row, input: Tensor, effort: Effort) -> None:
        contenders = (self._subject, self._baseline)
        counts = [_copies_past_l2(contender.layer, input) for contender in contenders]
        if max(counts) > _MAX_COPIES:
            row.warnings.append("the weights are too small to be rotated out of L2, so both stayed in it")
            counts = [1, 1]
        eager_ms = baseline.metrics[EAGER.time].value

        def rotation(contender: _Contender, count: int) -> list[Call]:
            return [functools.partial(layer, input) for layer in contender.rotation(count)]

        try:
            if max(counts) > 1:
                # Copying is slow, so first see whether one layer can be captured at all.
                capture(rotation(self._subject, 1), 1)
            ours, theirs = time_device(
                list(map(rotation, contenders, counts)), input.device, effort, eager_ms
            )
        except CaptureError as error:
            row.absent[DEVICE.time] = str(error)
            row.notes.append("TOPS are from eager time")
            with contextlib.suppress(CaptureError):
                alone = [rotation(self._baseline, counts[1])]
                baseline.add_times(DEVICE, *time_device(alone, input.device, effort, eager_ms))
        else:
            row.add_times(DEVICE, ours, theirs)
            baseline.add_times(DEVICE, theirs)

    def _add_rates(self, row: Row, layer: nn.Module, input: Tensor) -> None:
        """TOPS count the float layer's operations, whatever the variant skips, on the best clock at hand."""
        weight = self.layer.baseline.weight
        operations = 2 * input.numel() * weight.shape[0]
        milliseconds = row.metrics.get(DEVICE.time, row.metrics[EAGER.time]).value
        row.add(
            Metric("tops", operations / milliseconds / 1e9, "TOPS"),
            Metric("weight_bytes", held_bytes(layer), "B"),
            Metric("bits_per_weight", bits_per_weight([layer], weight.numel())),
        )


def _copies_past_l2(layer: nn.Module, input: Tensor) -> int:
    if math.prod(input.shape[:-1]) > _ROTATED_ROWS:
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(input.device).L2_cache_size
    return math.ceil(_L2_FILLS * cache_bytes / max(stored_bytes(layer), 1))


def _is_rounding(row: Row, dtype: torch.dtype) -> bool:
    # In FP32 the order of summing shows, and some formats decode in FP16.
    rounding = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    error = row.metrics.get("rel_error")
    return error is not None and error.value <= _EXACT_ROUNDINGS * rounding
