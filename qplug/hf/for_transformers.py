"""Registers qplug as a quantization method of transformers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from qplug.checkpoint.library_form import METHOD
from qplug.errors import CheckpointError
from qplug.hf.config import QplugConfig
from qplug.hf.float_layers import FloatLayers
from qplug.hf.placeholder import Placeholder
from qplug.hf.quantizer import SharedQuantizer
from qplug.hf.saved_layers import SavedLayers
from qplug.hf.saving import attributes_set, stored_state, wrap_save_pretrained


def register(modeling_utils: ModuleType) -> None:
    register_quantization_config(METHOD)(QplugConfig)
    register_quantizer(METHOD)(QplugQuantizer)
    wrap_save_pretrained(modeling_utils.PreTrainedModel, _declared)


class QplugQuantizer(SharedQuantizer, HfQuantizer):  # type: ignore[misc]
    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return stored_state(model, model.state_dict()), {}

    def _process_model_before_weight_loading(
        self, model: Any, *, checkpoint_files: list[str] | None, device_map: object, **_: Any
    ) -> None:
        if not self.pre_quantized:
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            self._float = FloatLayers(model, self.quantization_config, device_map, tied)
            return
        if checkpoint_files is None:
            raise CheckpointError("compressed layers load from a folder or a hub name, not from state_dict=")
        self._saved = SavedLayers(self.quantization_config.to_dict(), checkpoint_files)
        self._saved.hold_places(model, is_saved_class=model.config.architectures == [type(model).__name__])
        # Patterns for all layers at once, since transformers tries each of them on each tensor.
        patterns = {re.sub(r"\d+", r"\\d+", re.escape(key)) + "$" for key in self._saved.keys}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *patterns,
        }

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For device maps, and for the memory that transformers reserves. A code takes a byte at most."""
        if isinstance(owner := model.get_submodule(param_name.rpartition(".")[0]), Placeholder):
            return owner.stored_bytes
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return not self.pre_quantized and self._float.wants(param_name)

    def get_quantize_ops(self) -> QplugQuantizer:
        return self

    def convert(self, tensors: dict[str, Any], *, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        """Gives back what transformers is still to put into the model."""
        tensors = {key: each[0] if isinstance(each, list) else each for key, each in tensors.items()}
        for key in list(filter(self._float.wants, tensors)):
            self._float.take(key, tensors.pop(key))
            missing_keys.discard(key)
        return tensors


@contextmanager
def _declared(model: Any, config: QplugConfig) -> Iterator[None]:
    # With no conversions to undo, the tensors keep the names that the config gives their layers.
    with (
        attributes_set(model, hf_quantizer=QplugQuantizer(config), _weight_conversions=[]),
        attributes_set(model.config, quantization_config=config),
    ):
        yield
