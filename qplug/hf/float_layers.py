"""Compresses the layers of a float model one by one, as its library loads their weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.streaming import StreamingQuantizer
from qplug.compress.walk import Site
from qplug.errors import UsageError
from qplug.hf.config import QplugConfig
from qplug.hf.placeholder import Placeholder, replace_placeholders
from qplug.measure.memory import stored_bytes
from qplug.records import Context


class FloatLayers(StreamingQuantizer):
    def __init__(
        self, model: Any, config: QplugConfig, device_map: object, tied: Collection[str] = ()
    ) -> None:
        if not hasattr(config, "variant"):
            raise UsageError('QplugConfig needs a variant, as in QplugConfig("int4")')
        super().__init__(model, config.variant, Context(_main_device(device_map), model.dtype), tied)

    def take(self, key: str, tensor: Tensor) -> None:
        """`tensor` is on the device and in the dtype that the library chose."""
        self.receive(key, tensor)
        # transformers would initialize whatever it has not marked as loaded.
        loaded: Any = self._model.get_submodule(key.rpartition(".")[0])
        for parameter in loaded.parameters():
            parameter._is_hf_initialized = not parameter.is_meta

    def place(self, site: Site, layer: nn.Module) -> None:
        guard = site.module.get_parameter("weight").new_zeros(1)
        Placeholder(site, guard, stored_bytes(layer), lambda device, _: layer.to(device))

    def finish(self) -> None:
        replace_placeholders(self._model)
        super().finish()


def _main_device(device_map: Any) -> torch.device:
    if isinstance(device_map, str):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    places = device_map.values() if isinstance(device_map, Mapping) else ()
    return torch.device(next((place for place in places if str(place) not in ("cpu", "disk")), "cpu"))
