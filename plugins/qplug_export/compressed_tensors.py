"""Writes the checkpoints that vLLM and SGLang serve, and that transformers reads too."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

import qplug
from qplug_export.compressed_tensors_rules import (
    FORMAT,
    check_architecture,
    misfits,
    naming_model,
    schemes_of,
)
from qplug_export.experts import expert_layers, float_experts_apart, stored_apart
from qplug_export.parts import exported_parts, outlines_of
from qplug_export.served_names import Scheme, groups_and_ignored
from qplug_export.skeleton import linear_layers, skeleton_of


def write(model: Any, layers: Mapping[str, qplug.Codes], companions: Mapping[str, Any], folder: Path) -> None:
    check_architecture(model, companions)
    outlines = outlines_of(layers)
    if reasons := misfits(model, outlines):
        raise qplug.FormatError(next(iter(reasons.values())))
    experts = set(expert_layers(model))
    floats: dict[str, Tensor] = {}
    packed: dict[str, Tensor] = {}
    for key, part in exported_parts(model, layers, outlines):
        if isinstance(part, Tensor):
            floats[key] = part.contiguous()
            continue
        layer = key.removesuffix(".weight")
        for name, codes in stored_apart(model, layer, part) if layer in experts else [(layer, part)]:
            packed |= {f"{name}.{role}": tensor for role, tensor in _tensors(codes).items()}
    stored = revert_weight_conversion(naming_model(model), float_experts_apart(model, floats))
    unused = dict(companions.get("unused_tensors", {}))
    if clashing := unused.keys() & {*stored, *packed}:
        raise qplug.UsageError(f"the unused tensor {min(clashing)!r} has the name of one of the model's")
    stored = stored | unused
    save_torch_state_dict(dict(_apart(stored | packed)), folder, metadata={"format": "pt"})

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = _quantization_config(model, schemes_of(model, outlines), floats | stored)
    generation = model.generation_config if model.can_generate() else None
    for extra in (config, generation, companions.get("tokenizer"), companions.get("processor")):
        if extra is not None:
            extra.save_pretrained(folder)


def _apart(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The writer would refuse a part of a larger tensor, and keep only one name of a shared one."""
    seen = set()
    for key, tensor in tensors.items():
        tensor = tensor.contiguous()
        is_whole = tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.data_ptr() not in seen
        seen.add(tensor.data_ptr())
        yield key, tensor if is_whole else tensor.clone()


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


def _quantization_config(
    model: Any, schemes: Mapping[str, Scheme], floats: Mapping[str, Tensor]
) -> dict[str, Any]:
    """`floats` has the float tensors under both their names, the model's and the stored one."""
    modules = model.named_modules(remove_duplicate=False)
    tables = {name for name, module in modules if isinstance(module, nn.Embedding)}
    # A server makes a linear layer of any matrix, such as a router or a part of a head that drafts tokens.
    matrices = [
        key.removesuffix(".weight")
        for key, tensor in floats.items()
        if tensor.ndim > 1 and (key.endswith(".weight") or ".experts." in key)
    ]
    layers = linear_layers(skeleton_of(model)) | linear_layers(model)
    others = {*schemes, *expert_layers(model), *tables}
    formats = {scheme["format"] for scheme in schemes.values()}
    return {
        "quant_method": FORMAT,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        **groups_and_ignored(model, schemes, [name for name in (*layers, *matrices) if name not in others]),
    }
