"""Trains one block at a time: on the compressed model's inputs, towards the float model's outputs.

Each block so makes up for the errors of those before it too. All batches go through both models together, and
wait at each block as they do in calibration.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.calibration import lockstep
from qplug.compress.calibration.blocks import Block
from qplug.compress.calibration.placement import intercepted, lent, streamed
from qplug.compress.calibration.trace import trace_blocks
from qplug.compress.recovery.job import Job, mean_loss
from qplug.compress.recovery.student import restore, states_of
from qplug.inputs.batches import Call, map_tensors, model_device, move_tensors, run_batch
from qplug.measure.outputs import tensors_in
from qplug.methods.distillation import squared_error

# A block's arguments in the compressed model, and its output in the float one.
Example = tuple[Call, Any]


def train_by_block(job: Job, blocks: Sequence[Block], most_batches: int) -> None:
    models, device = (job.model, job.teacher), job.context.device
    batches = [*job.data.held_out, *job.data.training[:most_batches]]
    with streamed(job.teacher, blocks, device):
        run_first = functools.partial(run_batch, job.teacher, batches[0])
        stepped = trace_blocks(job.teacher, blocks, run_first).stepped
    unfinished = [block for block in stepped if block.layers]
    count = len(unfinished)
    job.left.update(dict.fromkeys(job.layers, "their blocks cannot be run apart from the model"))

    with contextlib.ExitStack() as stack:
        gates = {block: stack.enter_context(contextlib.ExitStack()) for block in stepped}
        for block, model in itertools.product(stepped, models):
            wait = functools.partial(lockstep.wait_at, block)
            gates[block].enter_context(intercepted(model.get_submodule(block.name), wait))
        runs = [functools.partial(run_batch, model, batch) for batch in batches for model in models]
        passes = stack.enter_context(lockstep.started(runs))
        ours, theirs = passes[::2], passes[1::2]
        while unfinished and (waiting := {each.request.block for each in passes if each.request}):
            block = next(block for block in stepped if block in waiting)
            gates[block].close()
            with lent(job.teacher, block.name, device), lent(job.model, block.name, device):
                targets = _outputs(job, job.teacher, block, theirs)
                if block in unfinished:
                    unfinished.remove(block)
                    title = f"recovering block {count - len(unfinished)} of {count} ({block.name or 'all'})"
                    _train_block(job, block, _examples(job, block, ours, theirs, targets), title)
                if unfinished:
                    _answer(ours, _outputs(job, job.model, block, ours))
                    _answer(theirs, targets)


def _calls_at(block: Block, passes: Sequence[lockstep.Pass]) -> dict[int, Call]:
    requests = enumerate(each.request for each in passes)
    return {index: request.call for index, request in requests if request and request.block == block}


def _outputs(job: Job, model: nn.Module, block: Block, passes: Sequence[lockstep.Pass]) -> dict[int, Any]:
    return {index: _output(job, model, block, call) for index, call in _calls_at(block, passes).items()}


def _answer(passes: Sequence[lockstep.Pass], outputs: Mapping[int, Any]) -> None:
    for index, output in outputs.items():
        passes[index].answer(output)


def _examples(
    job: Job,
    block: Block,
    ours: Sequence[lockstep.Pass],
    theirs: Sequence[lockstep.Pass],
    targets: Mapping[int, Any],
) -> dict[int, Example]:
    """By batch. Where the two models part ways, as in choosing experts, the float block gets our input."""
    float_calls, examples = _calls_at(block, theirs), {}
    for index, call in _calls_at(block, ours).items():
        in_step = index in float_calls and _shapes(call) == _shapes(float_calls[index])
        examples[index] = call, targets[index] if in_step else _output(job, job.teacher, block, call)
    return examples


def _shapes(call: Call) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(call)]


def _forward(job: Job, model: nn.Module, block: Block, call: Call) -> Any:
    """On copies, which the block may write into. The module's hooks are running already, around the wait."""
    args, kwargs = map_tensors(lambda tensor: tensor.to(job.context.device, copy=True), call)
    return model.get_submodule(block.name).forward(*args, **kwargs)


def _output(job: Job, model: nn.Module, block: Block, call: Call) -> Any:
    """Where the block's input is."""
    home = next((tensor.device for tensor in tensors_in(call)), model_device(model))
    return move_tensors(_forward(job, model, block, call), home)


def _train_block(job: Job, block: Block, by_batch: Mapping[int, Example], title: str) -> None:
    """Keeps the better of before and after."""

    def loss_of(example: Example) -> Tensor:
        call, target = example
        return squared_error(_forward(job, job.model, block, call), move_tensors(target, job.context.device))

    checks = [example for index, example in by_batch.items() if index < len(job.data.held_out)]
    examples = list(by_batch.values())[len(checks) :]
    if not (examples and checks):
        job.left.update(dict.fromkeys(block.layers, "too few of the batches reach them"))
        return
    for name in block.layers:
        del job.left[name]
    before, states = mean_loss(loss_of, checks), states_of(job.layers[name] for name in block.layers)
    job.train(block.layers, examples, loss_of, title)
    if not mean_loss(loss_of, checks) < before:
        restore(states)
        job.left.update({name: job.left.get(name, "their blocks got no better") for name in block.layers})
