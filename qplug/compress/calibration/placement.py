"""Steps into a block's calls, and lends the block to another device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from qplug.compress.calibration.blocks import Block
from qplug.inputs.batches import Call, model_device, move_tensors

Forward = Callable[..., Any]
Invoker = Callable[[Forward, Call], Any]


@contextlib.contextmanager
def intercepted(module: nn.Module, handler: Invoker) -> Iterator[None]:
    """Send the module's calls to `handler(forward, call)`. A hook could not take the call's place."""
    own, forward = vars(module).get("forward"), module.forward
    vars(module)["forward"] = lambda *args, **kwargs: handler(forward, (args, kwargs))
    try:
        yield
    finally:
        if own is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = own


@contextlib.contextmanager
def lent(model: nn.Module, name: str, device: torch.device | None) -> Iterator[Invoker]:
    """Keep a submodule on `device` for a while. Gives a function that runs calls there from where it was."""
    home = model_device(model.get_submodule(name))
    # A block on the meta device is offloaded, and its own hooks fetch its weights.
    if device is None or device == home or home.type == "meta":
        yield lambda forward, call: forward(*call[0], **call[1])
        return

    def run(forward: Forward, call: Call) -> Any:
        args, kwargs = move_tensors(call, device)
        return move_tensors(forward(*args, **kwargs), home)

    try:
        model.get_submodule(name).to(device)
        yield run
    finally:
        # By name again: a block that is a single layer may have been replaced by now.
        model.get_submodule(name).to(home)


@contextlib.contextmanager
def streamed(model: nn.Module, blocks: Sequence[Block], device: torch.device | None) -> Iterator[None]:
    """Has whole forward passes take each block to the device and back as they come to it."""

    def visit(block: Block, forward: Forward, call: Call) -> Any:
        with lent(model, block.name, device) as run:
            return run(forward, call)

    with contextlib.ExitStack() as stack:
        for block in blocks if device is not None else ():
            stack.enter_context(intercepted(model.get_submodule(block.name), functools.partial(visit, block)))
        yield
