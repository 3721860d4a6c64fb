"""Observes the drift of a block's layers: from the float model's inputs, or from the block's float output."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.calibration.closers import Closers, Gains
from qplug.compress.calibration.drift import Drift, difference
from qplug.compress.calibration.experts import BlockObserver
from qplug.compress.calibration.observer import Sighting, layer_input
from qplug.compress.calibration.padding import without_padding
from qplug.compress.walk import plain_layer
from qplug.inputs.batches import move_tensors
from qplug.layers.experts import stack_of
from qplug.records import StatisticName, Statistics

# Layers that feed one another each make up for the same drift. A block with more different inputs than a
# transformer's, before its closer, divides the drift among them.
_MAX_INPUTS = 3
# A capped row is at most this many times as long as the median one.
_MAX_LENGTH = 2


def _capping(tensor: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """FP32 [..., 1]: the factors that shorten the longest rows of [..., K]."""
    lengths: Tensor = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True, dtype=torch.float32)
    usual = without_padding(lengths, masks).nanmedian()
    return (_MAX_LENGTH * usual / lengths).clamp(max=1).where(usual > 0, 1).nan_to_num(1)


class _SeenAllError(BaseException):
    """Ends a run that has nothing more to show. A model's own `except Exception` lets it through."""


class InputObserver(BlockObserver):
    """Pairs the inputs of the `aimed` layers with those that they have in the float model.

    For each batch, run the float model's call under `recording`, and then ours under `watching`.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Collection[str],
        wanted: Collection[StatisticName],
        device: torch.device | None,
        aimed: Collection[str],
    ) -> None:
        super().__init__(model, names, wanted, device)
        self._aimed = [name for name in self._layers if name in aimed]
        self._recorded: dict[str, deque[Tensor]] = defaultdict(deque)
        self._drifts: dict[object, Drift] = defaultdict(Drift)
        self._last: dict[object, Sighting] = {}
        self._calls_left = 0
        self.has_layers = bool(names)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._forget()
        with self._before_each_call(1), contextlib.ExitStack() as hooks:
            for name in self._aimed:
                hook = functools.partial(self.record, name)
                hooks.enter_context(self._layers[name].register_forward_pre_hook(hook, with_kwargs=True))
            yield

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Cut the run short once it has made as many calls to be observed as the recorded one."""
        with super().watching(), self._before_each_call(-1), contextlib.suppress(_SeenAllError):
            yield
        self._forget()

    def record(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recorded[name].append(layer_input(args, kwargs).clone())

    def observe(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().observe(name, layer, args, kwargs)
        if not (self._recorded[name] and name in self._inputs and name in self._aimed):
            return
        seen, tensor, wanted = self._inputs[name], layer_input(args, kwargs), self._recorded[name].popleft()
        if seen not in self._last or not self._last[seen].matches(tensor):
            self._last[seen] = Sighting(tensor)
            tensor = tensor.to(seen.device)
            pair = (tensor, difference(wanted.to(seen.device), tensor))
            rows, errors = (without_padding(each, self.masks) for each in pair)
            self._drifts[seen].add(rows, errors, self.first_half)

    def take(self, name: str) -> Statistics | None:
        layer, seen = self._layers[name], self._inputs.get(name)
        statistics = super().take(name)
        sums = self._drifts[seen].sums if seen in self._drifts and name in self._aimed else None
        if statistics is None or seen is None or sums is None:
            return statistics
        weight = plain_layer(layer).weight.detach().to(sums)
        # In place, since a caller's autocast would otherwise narrow the sums.
        drift = sums.new_zeros(2, *weight.T.shape).baddbmm_(sums, weight.T.expand(2, -1, -1))
        return replace(statistics, drift=drift.mul_(2 / seen.rows * min(1, _MAX_INPUTS / len(self._drifts))))

    def _forget(self) -> None:
        self._recorded.clear()
        self._calls_left = 0

    @contextlib.contextmanager
    def _before_each_call(self, step: int) -> Iterator[None]:
        def count(*_: Any) -> None:
            self._calls_left += step
            if not self._calls_left:
                raise _SeenAllError

        with contextlib.ExitStack() as hooks:
            for module in (*self._layers.values(), *(tokens.experts for tokens in self._tokens.values())):
                hooks.enter_context(module.register_forward_pre_hook(count))
            yield


class OutputObserver(BlockObserver):
    """Pairs the inputs of a block's closers with the error of the block's output.

    Call `compare` after each run under `watching`, and have `gains` measure some of the runs.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Collection[str],
        wanted: Collection[StatisticName],
        device: torch.device | None,
        closers: Closers,
        capped: Collection[str],
    ) -> None:
        super().__init__(model, names, wanted, device)
        self.gains = Gains(model, closers)
        self._closers = closers
        self._capped = capped
        # Each layer's latest input, and the factors [..., 1] by which its rows were shortened.
        self._latest: dict[str, tuple[Tensor, Tensor | float]] = {}
        self._drifts: dict[str, Drift] = defaultdict(Drift)

    def observe(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = layer_input(args, kwargs)
        factors = _capping(tensor, self.masks) if name in self._capped else 1.0
        self._latest[name] = tensor * factors, factors
        super().observe(name, layer, (self._latest[name][0],), {})

    def compare(self, outputs: Sequence[Tensor], float_outputs: Sequence[Tensor]) -> None:
        """Take the block's tensors from the latest run, and from the float model's call if it made one."""
        latest, self._latest = self._latest, {}
        for name, place in self._closers.items():
            if place >= min(len(outputs), len(float_outputs)):
                continue
            device = self._device or outputs[place].device
            errors = difference(float_outputs[place].to(device), outputs[place].to(device)).flatten(0, -2)
            if name in self._tokens:
                self._tokens[name].add_errors(errors.to(outputs[place].dtype), self.first_half)
            elif name in latest and latest[name][0].shape[:-1].numel() == len(errors):
                inputs, factors = move_tensors(latest[name], device)
                pair = (inputs, errors.unflatten(0, inputs.shape[:-1]) * factors)
                rows, errors = (without_padding(each, self.masks) for each in pair)
                self._drifts[name].add(rows, errors, self.first_half)

    def take(self, name: str) -> Statistics | None:
        seen, sums = self._inputs.get(name), self._drifts.pop(name, Drift()).sums
        statistics = super().take(name)
        if statistics is None or seen is None or sums is None:
            return statistics
        return replace(statistics, drift=sums * (2 / seen.rows * self.gains.of(name)))

    def _gain_of(self, layer: str) -> Tensor | float:
        return self.gains.of(stack_of(layer))
