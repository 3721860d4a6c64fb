"""Says how each runtime opens an export, and what it needs for compressed experts."""

from __future__ import annotations

from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import qplug
from qplug_export.experts import expert_layers, has_halves, holder_of, is_llama4, is_transposed
from qplug_export.stored_names import StoredNames

_SERVING = """\
In this folder, run `vllm serve .` or `python -m sglang.launch_server --model-path .`. transformers opens it
with `from_pretrained`, given the `compressed-tensors` package, and so does `qplug.load`."""
_RULES = """\
```python
from transformers import conversion_mapping as rules, core_model_loading as ops

stack = ops.MergeModulelist(0)
stacks = [
{converters}]
known = rules.get_checkpoint_conversion_mapping("{kind}") or []
rules.register_checkpoint_conversion_mapping("{kind}", known + stacks, overwrite=True)
```"""


def serving(model: Any) -> str:
    """Give the part of the model card."""
    paragraphs = [_SERVING, *(f"Note that {caveat}." for caveat in caveats(model))]
    if holder := _unread_holder(model):
        paragraphs.append(_RULES.format(converters=_converters(holder), kind=_owner_type(model)))
    return "\n\n".join(paragraphs)


def caveats(model: Any) -> list[str]:
    """List where a runtime would misread the experts, which it may do without an error."""
    experts, found = _stacked_experts(model), []
    codes = model.get_submodule(experts[0]).export_codes() if experts else None
    if not isinstance(codes, qplug.Codes):
        return []
    if _unread_holder(model):
        found.append(
            f"transformers has no rule for the compressed experts of {type(model).__name__}, and fills them "
            "with random numbers unless the code in the export's README.md has run"
        )
    if codes.outer_scales is not None or codes.format.zero_point or (codes.rounds_inputs and codes.group):
        found.append("transformers 5.17 cannot decode experts of this number format, and 5.27 can")
    if not has_halves(holder_of(model, experts[0])) and not codes.rounds_inputs:
        found.append("vLLM 0.35 passes over packed experts of this architecture; serve fp8, or gguf")
    return found


def _stacked_experts(model: Any) -> list[str]:
    """Name the compressed layers that transformers has to stack when it loads them."""
    layers = [name for name in expert_layers(model) if hasattr(model.get_submodule(name), "export_codes")]
    return [] if not layers or is_llama4(holder_of(model, layers[0])) else layers


def _unread_holder(model: Any) -> Any:
    experts = _stacked_experts(model)
    unread = StoredNames(model, experts).unread_experts if experts else []
    return holder_of(model, unread[0]) if unread else None


def _owner_type(model: Any) -> str:
    """transformers looks a model's rules up under its class's name, and else under its type."""
    name = type(model).__name__
    return name if get_checkpoint_conversion_mapping(name) else str(model.config.model_type)


def _converters(holder: Any) -> str:
    lines = []
    for stack in holder.former_parameters:
        role, tensor = stack.removesuffix("_bias"), "bias" if stack.endswith("_bias") else "weight"
        if not hasattr(holder.get_submodule("0"), role):
            continue
        is_split = role == "gate_up_proj" and has_halves(holder)
        sources = [
            f"experts.*.{each}.{tensor}" for each in (("gate_proj", "up_proj") if is_split else (role,))
        ]
        steps = ["stack", *["ops.Concatenate(1)"] * is_split]
        steps += ["ops.Transpose(1, 2)"] * (tensor == "weight" and is_transposed(holder))
        lines.append(f"    ops.WeightConverter({sources}, 'experts.{stack}', [{', '.join(steps)}]),\n")
    return "".join(lines).replace("'", '"')
