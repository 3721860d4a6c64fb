"""What stands in a compressed layer's place while a library loads the rest of the model.

The libraries cast, initialize and replace the tensors that they find, so they never see the real layer.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor, nn

from qplug.compress.walk import Site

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
        site.put(self)

    @property
    def bias(self) -> Tensor:
        """For the initializers of parents, which expect one."""
        return self.weight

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


def replace_placeholders(model: nn.Module) -> None:
    for placeholder in [module for module in model.modules() if isinstance(module, Placeholder)]:
        placeholder.give_way()
