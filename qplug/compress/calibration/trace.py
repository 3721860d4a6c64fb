"""Runs one batch to learn the order of the blocks, and which of them can be run apart from the model."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from qplug.compress.calibration.blocks import Block
from qplug.compress.calibration.observer import Sighting, layer_input
from qplug.compress.calibration.placement import Forward, intercepted
from qplug.inputs.batches import Call
from qplug.measure.outputs import tensors_in


@dataclass(frozen=True)
class Schedule:
    """stepped: blocks at whose entrance all batches can wait, in the order in which they run.

    replayed: groups of blocks whose layers only whole forward passes show in full. That is so for a block
        that runs more than once in a call, as in ALBERT, for one whose layers are called from outside it, and
        for every block of a model that keeps activations in its own attributes. Each group costs a pass.
    """

    stepped: list[Block]
    replayed: list[list[Block]]


def trace_blocks(model: nn.Module, blocks: Sequence[Block], run_model: Callable[[], None]) -> Schedule:
    tracer = _Tracer(model, blocks)
    with contextlib.ExitStack() as stack:
        for block in blocks:
            module = model.get_submodule(block.name)
            stack.enter_context(intercepted(module, functools.partial(tracer.enter_block, block)))
            for name in block.layers:
                hook = functools.partial(tracer.enter_layer, block)
                stack.enter_context(
                    model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
                )
        run_model()
    return tracer.schedule()


class _Tracer:
    def __init__(self, model: nn.Module, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        inside = {part for block in blocks for part in model.get_submodule(block.name).modules()}
        self._outside = [module for module in model.modules() if module not in inside]
        self._kept_before = self._kept_tensors()
        self._keeps_state = False
        self._calls: Counter[Block] = Counter()
        self._running: list[Block] = []
        self._entered_sideways: set[Block] = set()
        self._lone_inputs: list[tuple[Sighting, Block]] = []
        self._leaders: dict[Block, Block] = {}

    def enter_block(self, block: Block, forward: Forward, call: Call) -> Any:
        self._calls[block] += 1
        # Activations that a model keeps on itself between blocks would be mixed up by batches taking turns.
        self._keeps_state |= not self._kept_tensors().keys() <= self._kept_before.keys()
        self._running.append(block)
        output = forward(*call[0], **call[1])
        self._running.pop()
        return output

    def enter_layer(self, block: Block, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not block.is_layer:
            if block not in self._running:
                self._entered_sideways.add(block)
            return
        # Layers that are blocks by themselves must be observed together if they read one tensor.
        tensor = layer_input(args, kwargs)
        leader = next((other for sighting, other in self._lone_inputs if sighting.matches(tensor)), None)
        if leader is None:
            self._lone_inputs.append((Sighting(tensor), block))
        else:
            self._leaders[block] = self._leaders.setdefault(leader, leader)

    def schedule(self) -> Schedule:
        stepped: list[Block] = []
        replayed: dict[Block, list[Block]] = {}
        for block in self._in_order():
            sideways = block in self._entered_sideways
            if not (self._keeps_state or sideways or self._calls[block] > 1 or block in self._leaders):
                stepped.append(block)
            elif block.layers:
                replayed.setdefault(self._leaders.get(block, block), []).append(block)
        return Schedule(stepped, list(replayed.values()))

    def _in_order(self) -> list[Block]:
        """A block that this batch did not reach, such as an expert, follows the one defined before it."""
        ranks = {block: rank for rank, block in enumerate(self._calls)}
        for previous, block in itertools.pairwise(self._blocks):
            ranks.setdefault(block, ranks.get(previous, -1))
        return sorted(self._blocks, key=lambda block: ranks.get(block, -1))

    def _kept_tensors(self) -> dict[int, Tensor]:
        """The tensors in plain attributes of the modules around the blocks, by identity."""
        values = [
            value
            for module in self._outside
            for key, value in vars(module).items()
            if key not in ("_parameters", "_buffers", "_modules")
            and isinstance(value, Tensor | list | tuple | dict)
        ]
        return {id(tensor): tensor for tensor in tensors_in(values)}
