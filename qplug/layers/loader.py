"""Has a backend rebuild a layer from its saved tensors, for a checkpoint or for a pickle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from qplug.errors import CheckpointError, QplugError
from qplug.layers.label import READ
from qplug.registry import BACKENDS, Plugin, load_plugin, plugin_names
from qplug.variants.options import build_options, option_names
from qplug.variants.resolve import describe_backend, missing_libraries


@dataclass(frozen=True)
class Loader:
    """A backend with one set of options."""

    plugin: Plugin
    options: Any

    def build(
        self, layer: nn.Linear | nn.Conv2d, name: str, tensors: Mapping[str, Tensor], device: torch.device
    ) -> nn.Module:
        """Build what replaces `layer`, which is on the meta device. It raises whatever the backend does."""
        hook = self.plugin.hook
        if self.plugin.implements("qplug_load_layer"):
            module = hook.qplug_load_layer(layer=layer, name=name, options=self.options, tensors=tensors)
        else:
            # Such a backend gets one random layer at a time, and the saved tensors replace what it makes.
            layer.to_empty(device=device)
            generator = torch.Generator(device).manual_seed(0)
            for parameter in layer.parameters():
                parameter.normal_(std=0.02, generator=generator)
            module = hook.qplug_quantize_layer(layer=layer, name=name, options=self.options, statistics=None)
            if isinstance(module, nn.Module):
                module.load_state_dict(tensors, assign=True)
        if not isinstance(module, nn.Module):
            raise ValueError(f"the backend returned {module!r} and no module")
        if differing := module.state_dict().keys() ^ tensors.keys():
            raise ValueError(f"the tensor {min(differing)!r} is missing or unexpected")
        if any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers())):
            raise ValueError("the backend left a tensor on the meta device")
        return module


def find_loader(name: str, options: Mapping[str, str], package: str | None = None) -> Loader:
    """Load the backend of this name. `package` is what an error tells the user to install."""
    if name not in plugin_names(BACKENDS):
        source = f"install {package}" if package else "install the plugin that provides it"
        raise CheckpointError(f"this model needs the backend {name!r}, which is not installed; {source}")
    try:
        plugin = load_plugin(BACKENDS, name)
        description = describe_backend(plugin)
        if missing := missing_libraries(description):
            raise CheckpointError(missing)
        if unknown := options.keys() - {READ, *option_names(description.options)}:
            raise CheckpointError(f"it has no option {min(unknown)!r}; install {package or 'a newer one'}")
        return Loader(plugin, description.options and build_options(description.options, options))
    except QplugError as error:
        raise CheckpointError(f"the backend {name!r} cannot load this model: {error}") from error
