"""Finds the layers that close a block, and measures how a change in their outputs reaches the block's.

A closer is the last layer to write to one of a block's outputs, as a feed-forward's second layer or a module
of experts is. It can make up for the whole error of that output, which includes the residual's.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.calibration.blocks import Block
from qplug.compress.calibration.placement import Forward, intercepted
from qplug.inputs.batches import Call
from qplug.layers.experts import Experts, NormedExperts, stack_of
from qplug.measure.outputs import tensors_in

# A closer's name, and the place of the output that it writes to among the block's tensors.
Closers = Mapping[str, int]

# As a share of a row's size, this stands out from BF16's rounding of the residual, and barely bends a norm.
_NUDGE = 0.25


def closer_for(model: nn.Module, layer: str) -> str | None:
    """The module that gives this layer's output: itself, or its experts.

    Their first layers have none. Nor have those before an expert's norm, which would undo a part of any move.
    """
    holder = model.get_submodule(stack_of(layer))
    if not isinstance(holder, Experts):
        return layer
    *_, (narrowing, _) = holder.expert(0).named_children()
    is_last = layer.endswith(f".{narrowing}") and not isinstance(holder, NormedExperts)
    return stack_of(layer) if is_last else None


@contextlib.contextmanager
def finding_closers(
    model: nn.Module, blocks: Sequence[Block], aimed: Collection[str]
) -> Iterator[Mapping[Block, Closers]]:
    """Give the closers among the aimed layers of each block, once the model has run in this context."""
    found: dict[Block, Closers] = {}
    calls: list[tuple[str, nn.Module, torch.Size]] = []

    def note(name: str, module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append((name, module, output.shape))

    def enter(block: Block, forward: Forward, call: Call) -> Any:
        calls.clear()
        output = forward(*call[0], **call[1])
        found[block] = _closers(calls, list(tensors_in(output)))
        return output

    with contextlib.ExitStack() as stack:
        for block in blocks:
            names = {closer_for(model, name) for name in block.layers if name in aimed}
            if block.is_layer or not names:
                continue
            stack.enter_context(intercepted(model.get_submodule(block.name), functools.partial(enter, block)))
            for name in filter(None, names):
                stack.enter_context(
                    model.get_submodule(name).register_forward_hook(functools.partial(note, name))
                )
        yield found


def _closers(calls: Sequence[tuple[str, nn.Module, torch.Size]], outputs: Sequence[Tensor]) -> Closers:
    """For each output, the last layer with rows like its own, and any routed experts before that."""
    counts = Counter(name for name, _, _ in calls)
    closers: dict[str, int] = {}
    for place, output in enumerate(outputs):
        if not (output.is_floating_point() and output.ndim > 1):
            continue
        fitting = {
            name: module
            for name, module, shape in calls
            if counts[name] == 1 and name not in closers and _fits(module, shape, output)
        }
        experts = [name for name, module in fitting.items() if isinstance(module, Experts)]
        closers.update(dict.fromkeys([*experts, *list(fitting)[-1:]], place))
    return closers


def _fits(module: nn.Module, shape: torch.Size, output: Tensor) -> bool:
    """Llama 4's experts give all tokens once for each expert."""
    copies = (1, module.num_experts) if isinstance(module, Experts) else (1,)
    return shape[-1] == output.shape[-1] and any(shape.numel() == each * output.numel() for each in copies)


class Gains:
    """Nudges the closers' outputs at random, and regresses each nudge on what it did to the block's output.

    That is 1 after a plain residual, and undoes a multiplier, a gate or a norm on the way. It is small where
    those differ much between tokens, and 0 where the channels are mixed. Closers of one output share it.
    """

    def __init__(self, model: nn.Module, closers: Closers) -> None:
        self._model, self._closers = model, closers
        self._sums: dict[str, Tensor] = {}

    def measure(self, outputs: Sequence[Tensor], run_again: Callable[[], Any]) -> None:
        """`outputs` are the block's tensors from a call that `run_again` repeats."""
        nudges: dict[str, Tensor] = {}

        def nudge(name: str, module: nn.Module, _: Any, output: Tensor) -> Tensor:
            wanted = outputs[self._closers[name]]
            if not _fits(module, output.shape, wanted):
                return output
            copies = output.reshape(-1, *wanted.flatten(0, -2).shape).clone()
            size = copies.sum(0).float().square().mean(-1, keepdim=True).sqrt()
            generator = torch.Generator(output.device).manual_seed(len(nudges))
            signs = torch.randint(2, copies.shape[1:], generator=generator, device=output.device) * 2 - 1
            nudges[name] = _NUDGE * size * signs
            copies[0] += nudges[name]
            return copies.view(output.shape)

        with contextlib.ExitStack() as hooks:
            for name in self._closers:
                module = self._model.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(functools.partial(nudge, name)))
            nudged = list(tensors_in(run_again()))
        for name, cause in nudges.items():
            before, after = (each[self._closers[name]].to(cause) for each in (outputs, nudged))
            if before.shape == after.shape:
                ratios = ((after - before).reshape(cause.shape) / cause).nan_to_num(0, 0, 0)
                sums = torch.stack([ratios.sum(0), ratios.square().sum(0)])
                self._sums[name] = self._sums.get(name, 0) + sums

    def of(self, closer: str) -> Tensor | float:
        """FP32 [N]: the change in each output of the closer that changes the block's output by one."""
        if closer not in self._sums:
            return 0.0
        total, squares = self._sums[closer].unbind()
        # A channel that barely gets through would need a move that costs its weights their precision.
        return (total / squares.clamp(min=squares.median())).nan_to_num(0, 0, 0)
