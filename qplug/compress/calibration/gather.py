"""Gathers statistics block by block, each block on the outputs of the compressed blocks before it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qplug.compress.calibration import lockstep
from qplug.compress.calibration.blocks import Block, find_blocks
from qplug.compress.calibration.experts import Batch, BlockObserver
from qplug.compress.calibration.padding import position_masks
from qplug.compress.calibration.placement import Invoker, intercepted, lent, streamed
from qplug.compress.calibration.trace import trace_blocks
from qplug.errors import QplugError, UsageError, one_line
from qplug.inputs.batches import Call, model_device, move_tensors, split_batch
from qplug.layers.base import decoded_weights
from qplug.measure.outputs import tensors_in
from qplug.records import StatisticName

_MasksByPass = Mapping[lockstep.Pass, Sequence[torch.Tensor]]


def gather_statistics(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Any],
    wanted: Collection[StatisticName],
    *,
    device: torch.device | str | None = None,
) -> Generator[Batch, None, None]:
    """Yield the statistics of `layers` by name, or `None` for a layer that the data never reached.

    One projection of several experts comes in one dictionary, and any other layer comes alone. Replace those
    layers in the model before asking for the next, and later blocks see the replacements' outputs. Each block
    runs twice for each batch: once to be observed, and once as it is afterwards. While a layer is yielded its
    block is on `device`, if one is given. Close the generator if you leave it early.
    """
    calls = [split_batch(batch) for batch in batches]
    if not calls:
        raise UsageError("the calibration data is empty; give at least one batch")
    if not layers:
        return
    gatherer = _Gatherer(model, layers, calls, wanted, None if device is None else torch.device(device))
    # This frame would otherwise keep every replaced layer's weights until the end.
    del layers
    with calibration_mode(model), decoded_weights(model, "on every call"):
        yield from gatherer.gather()


class _Gatherer:
    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, nn.Module],
        calls: Sequence[Call],
        wanted: Collection[StatisticName],
        device: torch.device | None,
    ) -> None:
        self._model = model
        self._calls = calls
        self._masks = [position_masks(model, call) for call in calls]
        self._wanted = wanted
        self._device = device
        self._home = model_device(model)
        self._blocks = find_blocks(model, layers)
        self._pending = set(layers)
        # Some models pass themselves to their blocks. Layers are left out, to be freed once replaced.
        self._not_copied = {id(module): module for module in model.modules() if list(module.children())}

    def gather(self) -> Iterator[Batch]:
        with streamed(self._model, self._blocks, self._device):
            run_first = functools.partial(self._run_model, self._calls[0])
            schedule = trace_blocks(self._model, self._blocks, run_first)
        yield from self._step_through(schedule.stepped)
        for group in schedule.replayed:
            observer = self._observer(group)
            with (
                streamed(self._model, self._blocks, self._device),
                observer.watching(),
                decoded_weights(self._model, "on every call"),
            ):
                for call, masks in zip(self._calls, self._masks, strict=True):
                    observer.masks = masks
                    self._run_model(call)
            yield from self._hand_over(group, observer)
        unreached = [block for block in self._blocks if self._pending.intersection(block.layers)]
        yield from self._hand_over(unreached, self._observer(unreached))

    def _step_through(self, blocks: Sequence[Block]) -> Iterator[Batch]:
        """Takes all batches through the model together, stopping at each block."""
        unfinished = {block for block in blocks if block.layers}
        if not unfinished:
            return
        with contextlib.ExitStack() as stack:
            gates = {block: stack.enter_context(contextlib.ExitStack()) for block in blocks}
            for block, gate in gates.items():
                wait = functools.partial(lockstep.wait_at, block)
                gate.enter_context(intercepted(self._model.get_submodule(block.name), wait))
            runs = [functools.partial(self._run_model, call) for call in self._calls]
            passes = stack.enter_context(lockstep.started(runs))
            while unfinished and (waiting := {each.request.block for each in passes if each.request}):
                block = next(block for block in blocks if block in waiting)
                # Backends must find the layers as they were.
                gates[block].close()
                unfinished.discard(block)
                here = {
                    each: masks
                    for each, masks in zip(passes, self._masks, strict=True)
                    if each.request and each.request.block == block
                }
                yield from self._step(block, here, go_on=bool(unfinished))

    def _step(self, block: Block, passes: _MasksByPass, go_on: bool) -> Iterator[Batch]:
        with lent(self._model, block.name, self._device) as run:
            if block.layers:
                yield from self._take(block, self._rehearse(block, passes, run))
            if not go_on:
                return
            module = self._model.get_submodule(block.name)
            with decoded_weights(module, "once"):
                for each in passes:
                    assert each.request is not None
                    with each.request.modes.applied(), _blamed_on_batch():
                        # Not the module itself: its hooks are already running, around the call that waits.
                        output = run(module.forward, each.request.call)
                    each.answer(output)

    def _rehearse(self, block: Block, passes: _MasksByPass, run: Invoker) -> BlockObserver:
        """Observes the block on each of the waiting calls, and throws its outputs away."""
        observer, module = self._observer([block]), self._model.get_submodule(block.name)
        with observer.watching():
            for each, masks in passes.items():
                request, observer.masks = each.request, masks
                assert request is not None
                with request.modes.applied(), _blamed_on_batch():
                    if block.is_layer:
                        observer.observe(block.layers[0], module, *request.call)
                    else:
                        run(module.forward, self._copy(request.call))
        return observer

    def _hand_over(self, blocks: Sequence[Block], observer: BlockObserver) -> Iterator[Batch]:
        for block in blocks:
            with lent(self._model, block.name, self._device):
                yield from self._take(block, observer)

    def _take(self, block: Block, observer: BlockObserver) -> Iterator[Batch]:
        self._pending.difference_update(block.layers)
        yield from observer.take_batches(block.layers)

    def _observer(self, blocks: Sequence[Block]) -> BlockObserver:
        names = [name for block in blocks for name in block.layers]
        return BlockObserver(self._model, names, self._wanted, self._device)

    def _run_model(self, call: Call) -> None:
        call = self._copy(call)
        # A batch that is partly on the model's device has the rest elsewhere on purpose.
        if self._home.type != "meta" and all(tensor.device != self._home for tensor in tensors_in(call)):
            call = move_tensors(call, self._home)
        args, kwargs = call
        with torch.no_grad(), _blamed_on_batch():
            self._model(*args, **kwargs)

    def _copy(self, call: Call) -> Call:
        """Arguments for a run that must leave no trace: models write into their inputs and caches."""
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors_in(call)}
        return copy.deepcopy(call, self._not_copied | copies)


@contextlib.contextmanager
def _blamed_on_batch() -> Iterator[None]:
    try:
        yield
    except (QplugError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UsageError(f"the model failed on a calibration batch: {one_line(error)}") from error


@contextlib.contextmanager
def calibration_mode(model: nn.Module) -> Iterator[None]:
    """No dropout, no key-value caches that fill up, and no fused path that goes around the layers."""
    training = {name for name, module in model.named_modules() if module.training}
    configs = [getattr(module, "config", None) for module in model.modules()]
    caching: list[Any] = [config for config in configs if getattr(config, "use_cache", None) is True]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    model.eval()
    torch.backends.mha.set_fastpath_enabled(False)
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for name, module in model.named_modules():
            module.training = name in training
