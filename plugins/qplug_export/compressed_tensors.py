"""Writes the checkpoints that vLLM and SGLang serve, and that transformers reads too."""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

import qplug
from qplug_export.experts import (
    EXPERTS_TARGET,
    check_experts,
    expert_layers,
    is_expert,
    router_key,
    stored_apart,
)
from qplug_export.refusal import require_plain_transformer
from qplug_export.smoothing import unsmoothed_parts

FORMAT = "compressed-tensors"
# vLLM runs each of these as one layer, with one scheme.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("gate_proj", "up_proj"))
# Each format that has a scheme, by its levels and whether it rounds its inputs: the storage and the type.
_SCHEMES = {
    (range(-8, 8), False): ("pack-quantized", "int"),
    (range(-128, 128), False): ("pack-quantized", "int"),
    (range(-128, 128), True): ("int-quantized", "int"),
    (qplug.E4M3, True): ("float-quantized", "float"),
}


def check_architecture(model: Any) -> None:
    require_plain_transformer(FORMAT, model)
    # A compressed layer keeps the `nf` of the Conv1D that it replaced.
    if any(isinstance(module, Conv1D) or hasattr(module, "nf") for module in model.modules()):
        raise qplug.UsageError(f"{FORMAT} has no scheme for GPT-2's Conv1D layers; use qplug.save")
    names = {f"{name}.weight": torch.empty(0) for name in _linear_layers(model)}
    if renamed := names.keys() - revert_weight_conversion(model, names).keys():
        raise qplug.UsageError(
            f"other runtimes know {min(renamed)!r} of {type(model).__name__} by another name, which qplug "
            f"cannot give it in {FORMAT}; use qplug.save"
        )


def write(model: Any, layers: Mapping[str, qplug.Codes], companions: Mapping[str, Any], folder: Path) -> None:
    check_architecture(model)
    if unknown := companions.keys() - {"tokenizer", "processor"}:
        raise qplug.UsageError(
            f"{FORMAT} has no place for the {min(unknown)}; leave it out, or use qplug.save"
        )
    if any(isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding) for name in layers):
        raise qplug.FormatError("transformers cannot read a compressed embedding table from it")
    check_experts(model, layers)
    experts = set(expert_layers(model))
    floats: dict[str, Tensor] = {}
    packed: dict[str, Tensor] = {}
    schemes = {}
    for key, part in unsmoothed_parts(model, layers):
        if isinstance(part, Tensor):
            floats[key] = part.contiguous()
            continue
        layer = key.removesuffix(".weight")
        for name, codes in stored_apart(model, layer, part) if layer in experts else [(layer, part)]:
            schemes[name] = _scheme(name, codes)
            packed |= {f"{name}.{role}": tensor.contiguous() for role, tensor in _tensors(codes).items()}
    ignored = [name for name in _linear_layers(model) if name not in schemes]
    _check_fused_layers(dict.fromkeys(ignored) | schemes)
    # vLLM makes a linear layer of each router.
    ignored += dict.fromkeys(f"{name.partition('.experts.')[0]}.gate" for name in schemes if is_expert(name))
    tensors = revert_weight_conversion(model, floats) | packed
    tensors = {router_key(model, key): _whole(tensor) for key, tensor in tensors.items()}
    save_torch_state_dict(tensors, folder, metadata={"format": "pt"})

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = _quantization_config(schemes, ignored)
    generation = model.generation_config if model.can_generate() else None
    for extra in (config, generation, companions.get("tokenizer"), companions.get("processor")):
        if extra is not None:
            extra.save_pretrained(folder)


def _whole(tensor: Tensor) -> Tensor:
    """A part of a larger tensor, such as one float expert, would be refused."""
    return tensor.clone() if tensor.nbytes < tensor.untyped_storage().nbytes() else tensor


def _linear_layers(model: nn.Module) -> list[str]:
    """Other than experts."""
    experts = set(expert_layers(model))
    return [
        name for name, each in model.named_modules() if isinstance(each, nn.Linear) and name not in experts
    ]


def _scheme(name: str, codes: qplug.Codes) -> dict[str, Any]:
    known = _SCHEMES.get((codes.format.levels, codes.rounds_inputs))
    if known is None or codes.format.zero_point or (codes.rounds_inputs and codes.group):
        raise qplug.FormatError(f"it has no scheme for the number format of {name!r}")
    if not codes.rounds_inputs and codes.values.shape[1] % (codes.group or 8):
        raise qplug.FormatError(
            f"its groups do not divide the features of {name!r}, so leave it out with exclude="
        )
    numbers = {"num_bits": codes.bits, "type": known[1], "symmetric": True}
    strategy = {"strategy": "group", "group_size": codes.group} if codes.group else {"strategy": "channel"}
    inputs = {"input_activations": numbers | {"strategy": "token", "dynamic": True}}
    scheme = {"format": known[0], "weights": numbers | strategy | {"dynamic": False}}
    return scheme | inputs if codes.rounds_inputs else scheme


def _tensors(codes: qplug.Codes) -> dict[str, Tensor]:
    if codes.rounds_inputs:
        return {"weight": codes.values, "weight_scale": codes.scales}
    # The first column goes in the lowest bits of an int32.
    unsigned = codes.indices()
    in_bytes = unsigned if codes.bits == 8 else unsigned[:, ::2] | unsigned[:, 1::2] << 4
    return {
        "weight_packed": in_bytes.contiguous().view(torch.int32),
        "weight_scale": codes.scales,
        "weight_shape": torch.tensor(codes.values.shape),
    }


def _check_fused_layers(schemes: Mapping[str, object]) -> None:
    for name, scheme in schemes.items():
        parent, _, own = name.rpartition(".")
        for sibling in (f"{parent}.{other}" for family in _FUSED if own in family for other in family):
            if schemes.get(sibling, scheme) != scheme:
                raise qplug.FormatError(f"vLLM runs {name!r} and {sibling!r} as one layer, but they differ")


def _quantization_config(schemes: Mapping[str, dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    targets = defaultdict(list)
    for name, scheme in schemes.items():
        targets[json.dumps(scheme), is_expert(name)].append(name)
    if sum(of_experts for _, of_experts in targets) > 1:
        raise qplug.FormatError("its readers take one scheme for all experts, but they differ")
    groups = [
        json.loads(scheme) | {"targets": [EXPERTS_TARGET] if of_experts else names}
        for (scheme, of_experts), names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": FORMAT,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }
