"""Registers qplug as a quantization method of transformers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers.configuration_utils import PreTrainedConfig
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.hub import create_and_tag_model_card

from qplug.checkpoint.library_form import METHOD
from qplug.errors import CheckpointError
from qplug.hf.config import QplugConfig
from qplug.hf.float_layers import FloatLayers
from qplug.hf.folders import wrap_from_pretrained, wrap_saving
from qplug.hf.placeholder import Placeholder, shown_as_float
from qplug.hf.quantizer import SharedQuantizer
from qplug.hf.resizing import wrap_resize
from qplug.hf.saved_layers import SavedLayers
from qplug.layers.label import compressed_layers


def register(modeling_utils: ModuleType) -> None:
    register_quantization_config(METHOD)(QplugConfig)
    register_quantizer(METHOD)(QplugQuantizer)
    wrap_saving(modeling_utils.PreTrainedModel, _model_card)
    wrap_from_pretrained(modeling_utils.PreTrainedModel)
    wrap_resize(modeling_utils.PreTrainedModel)
    for name in ("dtype", "device"):
        _answer_without_parameters(modeling_utils.ModuleUtilsMixin, name)


class QplugQuantizer(SharedQuantizer, HfQuantizer):  # type: ignore[misc]
    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, *, checkpoint_files: list[str] | None, device_map: object, **_: Any
    ) -> None:
        _initialize_around_placeholders(model)
        if not self.pre_quantized:
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            self._float = FloatLayers(model, self.quantization_config, device_map, tied)
            return
        if checkpoint_files is None:
            raise CheckpointError("compressed layers load from a folder or a hub name, not from state_dict=")
        self._saved = SavedLayers(self.quantization_config.to_dict(), checkpoint_files)
        self._is_saved_class = model.config.architectures == [type(model).__name__]
        self._saved.hold_places(model, None if self._is_saved_class else _renaming(model))
        # Patterns for all layers at once, since transformers tries each of them on each tensor.
        keys = self._saved.keys
        if not self._is_saved_class:
            keys |= set(map(_renaming(model), keys))
        patterns = {re.sub(r"\d+", r"\\d+", re.escape(key)) + "$" for key in keys}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *patterns,
        }

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        super().postprocess_model(model, **kwargs)
        # Some models, as Jamba, would take another path than the model that was saved.
        for module in model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                vars(config).pop("_is_quantized", None)
        return model

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """A save has the model's own tensors, which must not be transposed or joined a second time."""
        if "_saved" not in vars(self):
            return conversions
        return (
            [] if self._is_saved_class else [each for each in conversions if isinstance(each, WeightRenaming)]
        )

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For device maps, and for the memory that transformers reserves. A code takes a byte at most."""
        if isinstance(owner := model.get_submodule(param_name.rpartition(".")[0]), Placeholder):
            return owner.stored_bytes
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        # An adapter is loaded with the same quantizer, after that has finished.
        return "_float" in vars(self) and self._float.wants(param_name)

    def get_quantize_ops(self) -> QplugQuantizer:
        return self

    def convert(self, tensors: dict[str, Any], *, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        """Gives back what transformers is still to put into the model."""
        tensors = {key: each[0] if isinstance(each, list) else each for key, each in tensors.items()}
        for key in list(filter(self._float.wants, tensors)):
            self._float.take(key, tensors.pop(key))
            missing_keys.discard(key)
        return tensors


def _model_card(model: Any, repository: str, options: Mapping[str, Any]) -> Any:
    given = options.get("tags") or []
    tags = [*(model.model_tags or []), *([given] if isinstance(given, str) else given)]
    return create_and_tag_model_card(repository, list(dict.fromkeys(tags)), token=options.get("token"))


def _answer_without_parameters(base: type, name: str) -> None:
    """transformers asks the first parameter, and OLMo has none left once its tables are compressed."""
    ask = getattr(base, name).fget

    @functools.wraps(ask)
    def answer(model: Any) -> Any:
        try:
            return ask(model)
        except StopIteration:
            _, layer, _ = next(compressed_layers(model))
            return getattr(layer.weight, name)

    setattr(base, name, property(answer))


def _initialize_around_placeholders(model: Any) -> None:
    """A parent's initializer may reach into its layers, as Whisper's encoder does for its positions."""

    def initialize(*args: Any, **kwargs: Any) -> None:
        del model._initialize_missing_keys
        with shown_as_float(model):
            model._initialize_missing_keys(*args, **kwargs)

    model._initialize_missing_keys = initialize


def _renaming(model: Any) -> Callable[[str], str]:
    """Give the rule by which this class takes another's tensors, as a text model takes a larger model's."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    return lambda key: str(rename_source_key(key, renamings, [])[0])
