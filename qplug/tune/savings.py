"""What each replacement saves over its float layer: bytes, or time at the shapes that the layer sees."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.walk import find_layers, weight_shape
from qplug.inputs.batches import map_tensors
from qplug.layers.label import geometry_of
from qplug.measure.capture import Call
from qplug.measure.clocks import Effort, time_device, time_eager
from qplug.measure.memory import held_bytes
from qplug.measure.metrics import DEVICE, Clock
from qplug.measure.statistics import median_interval
from qplug.records import Workload

# For each distinct shape. A model has dozens, and the errors of their timings average out.
_EFFORT = Effort(None, seconds=0.05)


def bytes_saved(model: nn.Module, replacements: Mapping[str, nn.Module]) -> dict[str, float]:
    # Not what a float layer keeps alive, which for an expert is its whole stack.
    return {
        name: sum(each.nbytes for each in model.get_submodule(name).state_dict().values()) - held_bytes(new)
        for name, new in replacements.items()
    }


class LayerCalls:
    """The inputs that the layers get in the workload's timed call, with one kept for each distinct shape."""

    def __init__(self, workload: Workload) -> None:
        self._model = workload.model
        self._examples: dict[str, Tensor] = {}
        self._shapes: dict[str, Counter[str]] = {}
        self.values_written: Counter[str] = Counter()
        with contextlib.ExitStack() as stack, torch.no_grad():
            for name, site in find_layers(self._model).items():
                self._shapes[name] = Counter()
                hook = functools.partial(self._record, name)
                stack.enter_context(site.module.register_forward_hook(hook, prepend=True, with_kwargs=True))
            args, kwargs = map_tensors(Tensor.clone, (workload.args, dict(workload.kwargs)))
            self._model(*args, **kwargs)

    def milliseconds_saved(
        self, replacements: Mapping[str, nn.Module], clock: Clock, progress: Callable[[int, int], None]
    ) -> dict[str, float]:
        """For each call of the model. Raises `CaptureError` if the device clock cannot time a layer."""
        stand_ins = {shape: name for name in replacements for shape in self._shapes[name]}
        saved = {}
        for done, (shape, name) in enumerate(stand_ins.items()):
            progress(done, len(stand_ins))
            layers = (self._model.get_submodule(name), replacements[name])
            calls: list[Call] = [functools.partial(layer, self._examples[shape]) for layer in layers]
            saved[shape] = _difference_ms(calls, self._examples[shape].device, clock)
        return {
            name: sum(count * saved[shape] for shape, count in self._shapes[name].items())
            for name in replacements
        }

    def _record(
        self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> None:
        given: Tensor = (*args, *kwargs.values())[0]
        weights = (weight_shape(layer), layer.bias is None, *geometry_of(layer).values())
        shape = repr((weights, given.shape, given.stride(), given.dtype))
        if shape not in self._examples:
            self._examples[shape] = given.clone()
        self._shapes[name][shape] += 1
        self.values_written[name] += output.numel()


def _difference_ms(calls: list[Call], device: torch.device, clock: Clock) -> float:
    """How much quicker the second call is. Zero if noise could explain it, so that noise picks no layer."""
    with torch.no_grad():
        if clock is DEVICE:
            ((rough_ms,),) = time_eager(calls[:1], device, Effort(repeats=1, seconds=0))
            first, second = time_device([[call] for call in calls], device, _EFFORT, rough_ms)
        else:
            first, second = time_eager(calls, device, _EFFORT)
    differences = [before - after for before, after in zip(first, second, strict=True)]
    low, high = median_interval(differences)
    return 0.0 if low <= 0 <= high else statistics.median(differences)
