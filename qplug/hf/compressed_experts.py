"""Lets `from_pretrained` read the experts of a compressed-tensors export where transformers has no rule."""

# A model card holds a copy of this file, so it imports nothing of qplug's.

from typing import Any

import torch
from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.quantizers.auto import CompressedTensorsHfQuantizer

# For each stack, the names that its layers may be stored under, in the order of their rows.
LAYERS = {
    "gate_up_proj": ("gate_up_proj", "gate_proj", "up_proj", "w1", "w3"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj", "w2"),
}
TENSORS = ("", "_packed", "_scale", "_shape", "_zero_point", "_global_scale")


class Decode(ConversionOps):  # type: ignore[misc]
    def convert(
        self,
        found: Any,
        source_patterns: Any,
        target_patterns: Any,
        model: Any,
        full_layer_name: str,
        **_: Any,
    ) -> dict[str, torch.Tensor]:
        from compressed_tensors.compressors import BaseCompressor  # type: ignore[import-untyped]

        scheme = model.config.quantization_config.quantization_config.config_groups["group_0"]
        decode = BaseCompressor.get_value_from_registry(scheme.format).decompress
        layers: dict[str, dict[str, Any]] = {}
        for pattern in filter(found.get, source_patterns):
            layer, _dot, role = pattern.removesuffix("$").rpartition(".")
            layers.setdefault(layer, {})[role] = found[pattern]
        expected, parts = model.get_parameter(full_layer_name), []
        for tensors in layers.values():
            experts = (dict(zip(tensors, each, strict=True)) for each in zip(*tensors.values(), strict=True))
            decoded = (each["bias"] if "bias" in each else decode(each, scheme)["weight"] for each in experts)
            parts.append(torch.stack([each.to(expected.dtype) for each in decoded]))
        stack = torch.cat(parts, 1)
        holder = model.get_submodule(full_layer_name.rpartition(".")[0])
        if stack.ndim == 3 and getattr(holder, "is_transposed", False):
            stack = stack.mT.contiguous()
        if stack.shape != expected.shape:
            raise ValueError(f"{full_layer_name} must be {list(expected.shape)}, but is {list(stack.shape)}")
        return {target_patterns[0]: stack}


class ExpertsQuantizer(CompressedTensorsHfQuantizer):  # type: ignore[misc]
    # An export has this as its `transformers_weights`, a setting that only `from_pretrained` reads. That
    # raises it as a bad file name, where it would otherwise fill the experts with random numbers.
    NOTICE = (
        "to load these compressed experts, first run `import qplug.hf` or the code in the model's README.md"
    )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        names = {key.rpartition(".experts.")[2] for key, _ in model.named_parameters()}
        self._rules = [_rule(name) for name in sorted(names) if name.removesuffix("_bias") in LAYERS]

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> Any:
        # vLLM takes gpt-oss's codes under these names alone.
        renamings = [
            WeightRenaming(f"{served}_weight_", f"{layer}.weight_")
            for served, layer in (("w13", "gate_up_proj"), ("w2", "down_proj"))
        ]
        return [*renamings, *self._rules, *super().update_weight_conversions(conversions, *args)]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not self._rules or not all(rule.was_used() for rule in self._rules):
            raise ValueError("some of the model's experts were not found in the checkpoint")
        # They are floats now, and are saved as such.
        model._weight_conversions = [each for each in model._weight_conversions if each not in self._rules]
        return super()._process_model_after_weight_loading(model, **kwargs)


def _rule(stack: str) -> Any:
    layers, is_bias = LAYERS[stack.removesuffix("_bias")], stack.endswith("_bias")
    roles = ["bias"] if is_bias else [f"weight{suffix}" for suffix in TENSORS]
    sources = [rf"\.experts\.\d+\.{layer}.{role}$" for layer in layers for role in roles]
    return WeightConverter(sources, f".experts.{stack}", [Decode()])


def register(*_: object) -> None:
    """Checkpoints without the notice load as ever."""
    choose = modeling_utils.get_hf_quantizer

    def get_hf_quantizer(*args: Any, **kwargs: Any) -> Any:
        quantizer, config, device_map = choose(*args, **kwargs)
        is_ours = getattr(config, "transformers_weights", None) == ExpertsQuantizer.NOTICE
        if is_ours and isinstance(quantizer, CompressedTensorsHfQuantizer):
            quantizer.__class__ = ExpertsQuantizer
            for part in (config, config.get_text_config()):
                vars(part).pop("transformers_weights", None)
        return quantizer, config, device_map

    modeling_utils.get_hf_quantizer = get_hf_quantizer
