"""Steps into a block's calls, and lends the block to another device."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qplug.compress.calibration.blocks import Block, find_blocks
from qplug.compress.heap import return_freed_memory
from qplug.compress.memory import is_mapped, with_spare_runners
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
    """Keep a submodule on `device` for a while. Gives a function that runs calls there from where it was.

    Afterwards what lay in files does so again, and takes no more memory than before.
    """
    home = model_device(model.get_submodule(name))
    # A block on the meta device is offloaded, and its own hooks fetch its weights.
    stays = device is None or device == home or home.type == "meta"

    def run(forward: Forward, call: Call) -> Any:
        if device is None or stays:
            return forward(*call[0], **call[1])
        args, kwargs = move_tensors(call, device)
        return move_tensors(forward(*args, **kwargs), home)

    # Weak, so that each float layer is freed when it has been replaced.
    mapped = weakref.WeakKeyDictionary({} if stays else _mapped_tensors(model.get_submodule(name)))
    try:
        if not stays:
            model.get_submodule(name).to(device)
        yield run
    finally:
        for module, tensors in mapped.items():
            _put_back(module, tensors)
        # By name again: a block that is a single layer may have been replaced by now.
        block = model.get_submodule(name)
        if layers := with_spare_runners(block if stays else block.to(home)):
            for layer in layers:
                layer.reset_runner()
            return_freed_memory()


def _mapped_tensors(block: nn.Module) -> dict[nn.Module, dict[str, torch.Tensor]]:
    return {
        module: {
            role: tensor.data
            for role, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and is_mapped(tensor)
        }
        for module in block.modules()
    }


def _put_back(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    for role, tensor in tensors.items():
        if role in module._buffers:
            module._buffers[role] = tensor
        else:
            module.get_parameter(role).data = tensor


@contextlib.contextmanager
def streamed(
    model: nn.Module, blocks: Sequence[Block], device: torch.device | None, *, recomputes: bool = False
) -> Iterator[None]:
    """Has whole forward passes be lent each block as they come to it.

    recomputes: whether a backward pass runs each block anew, and so needs only one block's tensors at a time.
    """

    def visit(block: Block, forward: Forward, call: Call) -> Any:
        def run_lent(*args: Any, **kwargs: Any) -> Any:
            with lent(model, block.name, device) as run:
                return run(forward, (args, kwargs))

        if recomputes and torch.is_grad_enabled():
            return checkpoint(functools.partial(run_lent, **call[1]), *call[0], use_reentrant=False)
        return run_lent(*call[0], **call[1])

    with contextlib.ExitStack() as stack:
        for block in blocks if device is not None or recomputes or with_spare_runners(model) else ():
            stack.enter_context(intercepted(model.get_submodule(block.name), functools.partial(visit, block)))
        yield


def block_by_block(
    model: nn.Module, device: torch.device | None = None, *, recomputes: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Do as `streamed` does, for all of a model's blocks."""
    return streamed(model, find_blocks(model, {}), device, recomputes=recomputes)
