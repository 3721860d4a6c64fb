"""Runs one block for the passes that wait at it: to be observed, and then to let them go on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qplug.compress.calibration.aiming import InputObserver, OutputObserver
from qplug.compress.calibration.blocks import Block
from qplug.compress.calibration.lockstep import Pass
from qplug.compress.calibration.placement import Invoker
from qplug.errors import QplugError, UsageError, one_line
from qplug.inputs.batches import Call
from qplug.layers.base import decoded_weights
from qplug.measure.outputs import tensors_in

# The closers' gains are measured on one batch of this many. It is prime, unlike a sampler's usual steps.
_PROBED = 11


class Visit(NamedTuple):
    """One batch's passes that wait at a block. Ours has gone through compressed blocks, its twin not."""

    ours: Pass | None
    twin: Pass | None
    masks: Sequence[Tensor]
    first_half: float


class Rehearsal:
    """`run` makes a call where the block now is, and `copy` gives arguments that a run may write into."""

    def __init__(
        self,
        model: nn.Module,
        block: Block,
        visits: Sequence[Visit],
        run: Invoker,
        copy: Callable[[Call], Call],
    ) -> None:
        self._model, self._block, self._visits, self._run, self._copy = model, block, visits, run, copy
        # The twins get these only at the end, since a model may write into a block's output.
        self._float_outputs: dict[Pass | None, Any] = {}

    def observe_inputs(self, observer: InputObserver, is_last: bool) -> InputObserver:
        """Call it while the block is float, since this also makes the twins' calls."""
        block = self._block
        for ours, twin, observer.masks, observer.first_half in self._visits:
            if twin:
                with _modes_of(twin) as call, observer.recording():
                    if block.is_layer and block.layers:
                        observer.record(block.layers[0], self._module, *call)
                    # A head's outputs for all batches would be huge.
                    if not (is_last and block.is_layer):
                        self._float_outputs[twin] = self._forward(call)
            if ours and observer.has_layers:
                with _modes_of(ours) as call, observer.watching():
                    if block.is_layer:
                        observer.observe(block.layers[0], self._module, *call)
                    else:
                        self._forward(self._copy(call))
        return observer

    def observe_closers(self, observer: OutputObserver) -> OutputObserver:
        for index, visit in enumerate(visit for visit in self._visits if visit.ours):
            ours, twin, observer.masks, observer.first_half = visit
            with _modes_of(ours) as call:
                with observer.watching():
                    outputs = list(tensors_in(self._forward(self._copy(call))))
                observer.compare(outputs, list(tensors_in(self._float_outputs.get(twin))))
                if index % _PROBED == 0:
                    observer.gains.measure(outputs, functools.partial(self._forward, self._copy(call)))
        return observer

    def go_on(self) -> None:
        """Hand each pass its output. Ours get those of the block as it now is."""
        with decoded_weights(self._module, "once"):
            for ours, twin, _, _ in self._visits:
                if twin:
                    twin.answer(self._float_outputs.pop(twin))
                if ours:
                    with _modes_of(ours) as call:
                        output = self._forward(call)
                    ours.answer(output)

    @property
    def _module(self) -> nn.Module:
        """By name each time: a block that is a single layer may have been replaced."""
        return self._model.get_submodule(self._block.name)

    def _forward(self, call: Call) -> Any:
        # Not the module itself: its hooks are already running, around the call that waits.
        return self._run(self._module.forward, call)


@contextlib.contextmanager
def _modes_of(waiting: Pass | None) -> Iterator[Call]:
    """Give the call that a pass waits for, under the settings of its thread."""
    assert waiting is not None and waiting.request is not None
    with waiting.request.modes.applied(), blamed_on_batch():
        yield waiting.request.call


@contextlib.contextmanager
def blamed_on_batch() -> Iterator[None]:
    try:
        yield
    except (QplugError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UsageError(f"the model failed on a calibration batch: {one_line(error)}") from error
