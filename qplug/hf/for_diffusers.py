"""Registers qplug as a quantization method of diffusers."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.utils.hub_utils import load_or_create_model_card, populate_model_card
from torch import Tensor, nn

from qplug.checkpoint.library_form import METHOD
from qplug.hf.config import QplugConfig
from qplug.hf.float_layers import FloatLayers
from qplug.hf.folders import wrap_from_pretrained, wrap_saving
from qplug.hf.placeholder import Placeholder
from qplug.hf.quantizer import SharedQuantizer
from qplug.hf.saved_layers import SavedLayers


def register(modeling_utils: ModuleType) -> None:
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = QplugConfig
    AUTO_QUANTIZER_MAPPING[METHOD] = QplugQuantizer
    wrap_saving(modeling_utils.ModelMixin, _model_card)
    wrap_from_pretrained(modeling_utils.ModelMixin)


def register_pipelines(pipeline_utils: ModuleType) -> None:
    wrap_saving(pipeline_utils.DiffusionPipeline, _model_card)
    wrap_from_pretrained(pipeline_utils.DiffusionPipeline)


class QplugQuantizer(SharedQuantizer, DiffusersQuantizer):  # type: ignore[misc]
    is_serializable = True
    use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(self, config: QplugConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self._sized: list[Placeholder] = []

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


def _model_card(subject: Any, repository: str, options: Mapping[str, Any]) -> Any:
    is_pipeline = not isinstance(subject, nn.Module)
    return populate_model_card(load_or_create_model_card(repository, options.get("token"), is_pipeline))
