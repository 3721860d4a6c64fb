"""Registers qplug as a quantization method of diffusers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor, nn

from qplug.checkpoint.library_form import METHOD
from qplug.hf.config import QplugConfig
from qplug.hf.float_layers import FloatLayers
from qplug.hf.placeholder import Placeholder
from qplug.hf.quantizer import SharedQuantizer
from qplug.hf.saved_layers import SavedLayers
from qplug.hf.saving import attributes_set, stored_state, wrap_save_pretrained


def register(modeling_utils: ModuleType) -> None:
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = QplugConfig
    AUTO_QUANTIZER_MAPPING[METHOD] = QplugQuantizer
    wrap_save_pretrained(modeling_utils.ModelMixin, _declared)


class QplugQuantizer(SharedQuantizer, DiffusersQuantizer):  # type: ignore[misc]
    is_serializable = True
    use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(self, config: QplugConfig, *, saving: nn.Module | None = None, **options: Any) -> None:
        super().__init__(config, **options)
        self._saving = saving
        self._sized: list[Placeholder] = []

    def get_state_dict_and_metadata(
        self, state: dict[str, Tensor], **_: Any
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        return state if self._saving is None else stored_state(self._saving, state), {}

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        if not self.pre_quantized:
            return loaded_keys
        self._saved = SavedLayers(self.quantization_config.to_dict(), checkpoint_files)
        return sorted(set(loaded_keys) - self._saved.keys)

    def _process_model_before_weight_loading(self, model: Any, *, device_map: object, **_: Any) -> None:
        if not self.pre_quantized:
            self._float = FloatLayers(model, self.quantization_config, device_map)
            return
        self._saved.hold_places(model)
        # diffusers chooses a device map by the parameters' sizes, and then calls `validate_environment`.
        self._sized = [module for module in model.modules() if isinstance(module, Placeholder)]
        for placeholder in self._sized:
            room = torch.empty(placeholder.stored_bytes, dtype=torch.uint8, device="meta")
            placeholder.room = nn.Parameter(room, requires_grad=False)

    def validate_environment(self, **_: Any) -> None:
        while self._sized:
            del self._sized.pop().room

    def check_if_quantized_param(self, model: Any, value: Tensor, key: str, *args: Any, **_: Any) -> bool:
        return not self.pre_quantized and self._float.wants(key)

    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, *args: Any, **_: Any
    ) -> None:
        self._float.take(key, value.to(device))


@contextmanager
def _declared(model: Any, config: QplugConfig) -> Iterator[None]:
    settings = FrozenDict({**model.config, "quantization_config": config})
    with attributes_set(model, hf_quantizer=QplugQuantizer(config, saving=model), _internal_dict=settings):
        yield
