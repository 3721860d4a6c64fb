"""Says how each runtime opens an export, and gives transformers the rules for experts that it lacks."""

from __future__ import annotations

import json
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import qplug
from qplug_export.compressed_tensors_rules import is_packed
from qplug_export.experts import expert_layers, has_halves, holder_of, is_llama4, is_transposed
from qplug_export.stored_names import StoredNames

_SERVING = """\
In this folder, run `vllm serve .` or `python -m sglang.launch_server --model-path .`. `qplug.load` opens it
too, and so does transformers' `from_pretrained`, given the `compressed-tensors` package."""
_RULES = """\
```python
import torch
from compressed_tensors.compressors import BaseCompressor
from transformers import conversion_mapping as rules, core_model_loading as ops

class Decode(ops.ConversionOps):
    def convert(self, found, source_patterns, target_patterns, model, full_layer_name, **_):
        scheme = model.config.quantization_config.quantization_config.config_groups["group_0"]
        decode = BaseCompressor.get_value_from_registry(scheme.format).decompress
        layers = {{}}
        for key in source_patterns:
            layer, tensor = key.rstrip("$").rsplit(".", 1)
            layers.setdefault(layer, {{}})[tensor] = found[key]
        stacks = [
            torch.stack([decode(dict(zip(own, one)), scheme)["weight"] for one in zip(*own.values())])
            for own in layers.values()
        ]
        return {{target_patterns[0]: torch.cat(stacks, 1).to(model.get_parameter(full_layer_name).dtype)}}

def rule(layers, tensors, stack, *steps):
    sources = [f"experts.*.{{layer}}.{{tensor}}$" for layer in layers for tensor in tensors]
    return ops.WeightConverter(sources, f"experts.{{stack}}", list(steps))

tensors = {tensors}
added = [
{converters}]
known = rules.get_checkpoint_conversion_mapping("{kind}") or []
rules.register_checkpoint_conversion_mapping("{kind}", added + known, overwrite=True)
```"""


def serving(model: Any) -> str:
    """Give the part of the model card that says how to serve the export."""
    paragraphs = [_SERVING, *(f"Note that {caveat}." for caveat in caveats(model))]
    if _needs_rules(model):
        # transformers looks a model's rules up under its class's name, and else under its type.
        name = type(model).__name__
        kind = name if get_checkpoint_conversion_mapping(name) else model.config.model_type
        tensors = json.dumps(_tensor_names(_codes_of_experts(model)))
        paragraphs.append(_RULES.format(tensors=tensors, converters=_converters(model), kind=kind))
    return "\n\n".join(paragraphs)


def caveats(model: Any) -> list[str]:
    """List where a runtime would misread the experts, which it may do without an error."""
    found = []
    if _needs_rules(model):
        found.append(
            "transformers reads these compressed experts rightly only after the code in the export's "
            "README.md has run; without it, it fails or computes with wrong ones"
        )
    codes = _codes_of_experts(model)
    if codes and is_packed(codes) and not has_halves(holder_of(model, _stacked_experts(model)[0])):
        found.append("vLLM 0.35 passes over packed experts of this architecture; for it, export fp8")
    return found


def _stacked_experts(model: Any) -> list[str]:
    """Name the compressed layers that transformers has to stack when it loads them."""
    layers = [name for name in expert_layers(model) if hasattr(model.get_submodule(name), "export_codes")]
    return [] if not layers or is_llama4(holder_of(model, layers[0])) else layers


def _codes_of_experts(model: Any) -> Any:
    """Give those of one layer, which stand for all, or `None`."""
    codes = next((model.get_submodule(name).export_codes() for name in _stacked_experts(model)), None)
    return codes if isinstance(codes, qplug.Codes) else None


def _needs_rules(model: Any) -> bool:
    """Where it has a rule for their names, transformers decodes experts from codes and plain scales alone."""
    if (codes := _codes_of_experts(model)) is None:
        return False
    if codes.outer_scales is not None or codes.format.zero_point or (codes.group and not is_packed(codes)):
        return True
    return bool(StoredNames(model, _stacked_experts(model)).unread_experts)


def _tensor_names(codes: qplug.Codes) -> list[str]:
    if not is_packed(codes):
        return ["weight", "weight_scale"]
    further = {
        "weight_shape": codes.format.is_integer,
        "weight_zero_point": codes.format.zero_point,
        "weight_global_scale": codes.outer_scales is not None,
    }
    return ["weight_packed", "weight_scale", *(name for name, is_there in further.items() if is_there)]


def _converters(model: Any) -> str:
    experts = _stacked_experts(model)
    names, holder, lines = StoredNames(model, experts), holder_of(model, experts[0]), []
    for layer in experts[:2]:
        stack, pieces = (
            layer.rpartition(".")[2],
            sorted(names.pieces(layer), key=lambda each: each.rows.start or 0),
        )
        stored = json.dumps([piece.name.rpartition(".")[2] for piece in pieces])
        steps = "Decode(), ops.Transpose(1, 2)" if is_transposed(holder) else "Decode()"
        lines.append(f'    rule({stored}, tensors, "{stack}", {steps}),\n')
        if model.get_submodule(layer).bias is not None:
            steps = "ops.MergeModulelist(0)" + ", ops.Concatenate(1)" * (len(pieces) > 1)
            lines.append(f'    rule({stored}, ["bias"], "{stack}_bias", {steps}),\n')
    return "".join(lines)
