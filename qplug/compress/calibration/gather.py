"""Gathers statistics block by block, each block on the outputs of the compressed blocks before it."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qplug.compress.calibration import lockstep
from qplug.compress.calibration.aiming import InputObserver, OutputObserver
from qplug.compress.calibration.blocks import Block, find_blocks
from qplug.compress.calibration.closers import Closers, closer_for, finding_closers
from qplug.compress.calibration.drift import first_half
from qplug.compress.calibration.experts import Batch, BlockObserver
from qplug.compress.calibration.padding import position_masks
from qplug.compress.calibration.placement import intercepted, lent, streamed
from qplug.compress.calibration.rehearsal import Rehearsal, Visit, blamed_on_batch
from qplug.compress.calibration.trace import trace_blocks
from qplug.errors import UsageError
from qplug.inputs.batches import Call, model_device, move_tensors, split_batch
from qplug.layers.base import decoded_weights
from qplug.layers.table import Table
from qplug.measure.outputs import tensors_in
from qplug.records import StatisticName


def gather_statistics(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Any],
    wanted: Sequence[StatisticName],
    *,
    device: torch.device | str | None = None,
    aimed: Collection[str] = (),
    capped: Collection[str] = (),
    finished: Collection[str] = (),
) -> Generator[Batch, None, None]:
    """Yield the statistics of `layers` by name, or `None` for a layer that the data never reached.

    One projection of several experts comes in one dictionary, and any other layer comes alone. Replace those
    layers in the model before asking for the next, and later blocks see the replacements' outputs. Each block
    runs twice for each batch: once to be observed, and once as it is afterwards. While a layer is yielded its
    block is on `device`, if one is given. Close the generator if you leave it early.

    The layers named in `aimed` get their drift too. For that, each batch also goes through the blocks as they
    were, and a block's closers are observed in a further run, after its other layers have been replaced.
    Those closers that are named in `capped` have their longest input rows shortened.

    A block whose layers are all among `finished` is not observed, and they come with `None`.
    """
    calls = [split_batch(batch) for batch in batches]
    if not calls:
        raise UsageError("the calibration data is empty; give at least one batch")
    if not layers:
        return
    device = None if device is None else torch.device(device)
    gatherer = _Gatherer(model, layers, calls, wanted, device, _movable(model, aimed), set(capped), finished)
    # This frame would otherwise keep every replaced layer's weights until the end.
    del layers
    with calibration_mode(model), decoded_weights(model, "on every call"):
        yield from gatherer.gather()


def _movable(model: nn.Module, names: Iterable[str]) -> set[str]:
    """The linear layers among these. A tied head stays, since its rows are the embeddings too."""
    tied = {module.rows for module in model.modules() if isinstance(module, Table)}
    layers = ((name, model.get_submodule(name)) for name in names)
    return {name for name, layer in layers if not (isinstance(layer, nn.Conv2d) or layer in tied)}


class _Gatherer:
    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, nn.Module],
        calls: Sequence[Call],
        wanted: Collection[StatisticName],
        device: torch.device | None,
        aimed: Collection[str],
        capped: Collection[str],
        finished: Collection[str],
    ) -> None:
        self._model = model
        self._aimed, self._capped, self._finished = aimed, capped, finished
        self._closers: Mapping[Block, Closers] = {}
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
        with (
            streamed(self._model, self._blocks, self._device),
            finding_closers(self._model, self._blocks, self._aimed) as self._closers,
        ):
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
                batches = zip(self._calls, self._masks, strict=True)
                for call, masks in () if all(map(self._is_finished, group)) else batches:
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
            passes = stack.enter_context(lockstep.started(runs * 2 if self._aimed else runs))
            while unfinished and (waiting := {each.request.block for each in passes if each.request}):
                block = next(block for block in blocks if block in waiting)
                # Backends must find the layers as they were.
                gates[block].close()
                unfinished.discard(block)
                yield from self._step(block, self._visits(block, passes), go_on=bool(unfinished))

    def _visits(self, block: Block, passes: Sequence[lockstep.Pass]) -> list[Visit]:
        """`passes` has one for each batch, and then their twins if there are any."""
        count = len(self._calls)
        here = [each if each.request and each.request.block == block else None for each in passes]
        batches = enumerate(itertools.zip_longest(here[:count], here[count:]))
        return [Visit(*pair, self._masks[at], first_half(at, count)) for at, pair in batches if any(pair)]

    def _step(self, block: Block, visits: Sequence[Visit], go_on: bool) -> Iterator[Batch]:
        model, closers = self._model, self._closers.get(block, {})
        observed = () if self._is_finished(block) else block.layers
        closes = {name: name in self._aimed and closer_for(model, name) in closers for name in observed}
        first, last = ([name for name in closes if closes[name] == kind] for kind in (False, True))
        with lent(model, block.name, self._device) as run:
            rehearsal = Rehearsal(model, block, visits, run, self._copy)
            settings = self._wanted, self._device
            yield from self._take(
                first,
                rehearsal.observe_inputs(InputObserver(model, first, *settings, self._aimed), not go_on),
            )
            if last:
                with decoded_weights(model.get_submodule(block.name), "once"):
                    yield from self._take(
                        last,
                        rehearsal.observe_closers(
                            OutputObserver(model, last, *settings, closers, self._capped)
                        ),
                    )
            if block.layers and not observed:
                self._pending.difference_update(block.layers)
                yield dict.fromkeys(block.layers)
            if go_on:
                rehearsal.go_on()

    def _is_finished(self, block: Block) -> bool:
        return all(name in self._finished for name in block.layers)

    def _hand_over(self, blocks: Sequence[Block], observer: BlockObserver) -> Iterator[Batch]:
        for block in blocks:
            with lent(self._model, block.name, self._device):
                yield from self._take(block.layers, observer)

    def _take(self, names: Sequence[str], observer: BlockObserver) -> Iterator[Batch]:
        self._pending.difference_update(names)
        yield from observer.take_batches(names)

    def _observer(self, blocks: Sequence[Block]) -> BlockObserver:
        names = [name for block in blocks for name in block.layers]
        return BlockObserver(self._model, names, self._wanted, self._device)

    def _run_model(self, call: Call) -> None:
        call = self._copy(call)
        # A batch that is partly on the model's device has the rest elsewhere on purpose.
        if self._home.type != "meta" and all(tensor.device != self._home for tensor in tensors_in(call)):
            call = move_tensors(call, self._home)
        args, kwargs = call
        with torch.no_grad(), blamed_on_batch():
            self._model(*args, **kwargs)

    def _copy(self, call: Call) -> Call:
        """Arguments for a run that must leave no trace: models write into their inputs and caches."""
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors_in(call)}
        return copy.deepcopy(call, self._not_copied | copies)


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
