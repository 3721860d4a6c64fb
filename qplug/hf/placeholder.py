"""What stands in a compressed layer's place while a library loads the rest of the model.

The libraries cast, initialize and replace the tensors that they find, so they never see the real layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor, nn

from qplug.checkpoint.ties import attributes_set
from qplug.compress.walk import Site
from qplug.layers.experts import Experts
from qplug.layers.stacks import stacks_of

Build = Callable[[torch.device, torch.dtype], nn.Module]


class Placeholder(nn.Module):
    """Takes the layer's guard as its `weight`, and so learns the device and the dtype meant for the layer.

    stored_bytes: what the layer will hold, for those who choose a device map.
    """

    def __init__(self, site: Site, guard: Tensor, stored_bytes: int, build: Build) -> None:
        super().__init__()
        self.weight = nn.Parameter(guard)
        self.stored_bytes = stored_bytes
        self._site, self._build = site, build
        layer = site.module
        self.float_form = {
            name: torch.empty_like(each, device="meta") for name, each in layer.named_parameters()
        }
        # Parents' initializers read these.
        vars(self).update({name: each for name, each in vars(layer).items() if type(each) is int}, bias=None)
        site.put(self)

    def give_way(self) -> None:
        """Put the real layer here, under the hooks that a device map calls for."""
        hook = getattr(self, "_hf_hook", None)
        is_offloaded = hook is not None and hook.offload
        layer = self._build(torch.device("cpu") if is_offloaded else self.weight.device, self.weight.dtype)
        if hook is not None and hook.execution_device not in (None, "cpu", torch.device("cpu")):
            if is_offloaded:
                cpu_offload(layer, torch.device(hook.execution_device), offload_buffers=True)
            else:
                add_hook_to_module(layer, AlignDevicesHook(hook.execution_device))
        self._site.put(layer.eval())


@contextmanager
def shown_as_float(model: nn.Module) -> Iterator[None]:
    """For a while placeholders and separate experts show the tensors that they had, on the meta device."""
    shown: dict[nn.Module, dict[str, Tensor]] = {
        module: module.float_form for module in model.modules() if isinstance(module, Placeholder)
    }
    with ExitStack() as changes:
        for module, tensors in shown.items():
            changes.enter_context(attributes_set(module, **tensors))
        for module in model.modules():
            if isinstance(module, Experts):
                changes.enter_context(attributes_set(module, **stacks_of(module, torch.device("meta"))))
        yield


def replace_placeholders(model: nn.Module) -> None:
    for placeholder in [module for module in model.modules() if isinstance(module, Placeholder)]:
        placeholder.give_way()
