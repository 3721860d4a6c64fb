"""Writes the checkpoints that vLLM and SGLang serve, and that transformers reads too."""

from __future__ import annotations

import operator
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn

import qplug
from qplug_export.compressed_tensors.companion_files import write_companions
from qplug_export.compressed_tensors.readers import add_notice, caveats, needs_reading_code
from qplug_export.compressed_tensors.rules import (
    FORMAT,
    check_architecture,
    is_packed,
    misfits,
    schemes_of,
    stored_groups,
)
from qplug_export.compressed_tensors.schemes import to_tensors
from qplug_export.compressed_tensors.served_names import fused_layers, groups_and_ignored, interleaved_name
from qplug_export.compressed_tensors.stored_names import StoredNames
from qplug_export.experts import expert_layers, float_experts_apart, is_expert
from qplug_export.fp4 import share_global_scale
from qplug_export.parts import exported_parts, outlines_of
from qplug_export.skeleton import linear_layers


def write(model: Any, layers: Mapping[str, qplug.Codes], companions: Mapping[str, Any], folder: Path) -> None:
    check_architecture(model, companions)
    outlines = outlines_of(layers)
    if reasons := misfits(model, outlines):
        raise qplug.FormatError(next(iter(reasons.values())))
    names, groups = StoredNames(model, layers), stored_groups(outlines)
    joined = {name: parts for parts, _ in fused_layers(layers) for name in parts}
    floats: dict[str, Tensor] = {}
    packed: dict[str, Tensor] = {}
    is_exact, store = True, qplug.DiskStore(folder)
    for key, part in exported_parts(model, layers, outlines):
        layer = key.rpartition(".")[0]
        if layer not in layers:
            assert isinstance(part, Tensor)
            floats[key] = part.contiguous()
        elif isinstance(part, Tensor):
            packed |= {f"{name}.bias": part[rows] for name, rows in names.pieces(layer)}
        else:
            if part.outer_scales is not None and layer in joined:
                shared = share_global_scale([layers[name] for name in joined[layer]])
                part = shared[joined[layer].index(layer)]
            # transformers casts a scale to the model's dtype, unless it has to rename it.
            stays_wide = not is_packed(part) and (is_expert(layer) or names.of(layer) == layer)
            codes = _with_scales_in(torch.float32 if stays_wide else model.dtype, part)
            is_exact &= torch.equal(codes.scales.float(), part.scales.float())
            tensors = _layer_tensors(codes.regroup(groups[layer]), names, layer)
            packed |= {name: store.keep(_copy(tensor)) for name, tensor in tensors.items()}
    # Only these experts have a gate and an up projection in one layer.
    if any(is_expert(key) and ".gate_up_proj." in key for key in packed):
        packed = {interleaved_name(key): tensor for key, tensor in packed.items()}
    stored = dict(_apart(names.floats(float_experts_apart(model, floats) if layers else floats), store))
    unused = dict(companions.get("unused_tensors", {}))
    if clashing := unused.keys() & {*stored, *packed}:
        raise qplug.UsageError(f"the unused tensor {min(clashing)!r} has the name of one of the model's")
    stored |= unused
    save_torch_state_dict(dict(_apart((stored | packed).items(), store)), folder, metadata={"format": "pt"})
    quantization = _quantization_config(model, outlines, names, floats | stored) if layers else None
    write_companions(model, companions, folder, quantization)
    if needs_reading_code(model):
        add_notice(folder / "config.json")
    # safetensors makes its files private, and a server often runs as another user.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)
    rounding = f"the scales were rounded to {model.dtype}, in which the runtimes load them"
    for caveat in [*caveats(model), *([] if is_exact else [rounding])]:
        warnings.warn(caveat, stacklevel=2)


def _with_scales_in(dtype: torch.dtype, codes: qplug.Codes) -> qplug.Codes:
    """The servers hold float scales of packed layers in the model's dtype, and the others in FP32."""
    if codes.format.scale_bits <= 8:
        return codes
    if not (scales := codes.scales.to(dtype)).isfinite().all():
        raise qplug.UsageError(f"some scales are beyond the range of {dtype}; load the model in bfloat16")
    return replace(codes, scales=scales)


def _layer_tensors(codes: qplug.Codes, names: StoredNames, layer: str) -> dict[str, Tensor]:
    return {
        f"{name}.{role}": tensor
        for name, rows in names.pieces(layer)
        for role, tensor in to_tensors(codes.map_rows(operator.itemgetter(rows))).items()
    }


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _apart(tensors: Iterable[tuple[str, Tensor]], store: qplug.DiskStore) -> Iterator[tuple[str, Tensor]]:
    """The writer would refuse a part of a larger tensor, and keep only one name of a shared one."""
    seen = set()
    for key, tensor in tensors:
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if is_whole and tensor.data_ptr() not in seen:
            seen.add(tensor.data_ptr())
            yield key, tensor
        else:
            yield key, store.keep(_copy(tensor))


def _quantization_config(
    model: Any, layers: Mapping[str, qplug.Codes], names: StoredNames, floats: Mapping[str, Tensor]
) -> dict[str, Any]:
    """`floats` has the float tensors under both their names, the model's and the stored one."""
    modules = model.named_modules(remove_duplicate=False)
    tables = {name for name, module in modules if isinstance(module, nn.Embedding)}
    # transformers looks for a layer's scheme under its own name, and the servers under the stored one.
    schemes = schemes_of(layers)
    schemes |= {piece.name: scheme for name, scheme in schemes.items() for piece in names.pieces(name)}
    # A server makes a linear layer of any matrix, such as a router or a part of a head that drafts tokens.
    matrices = [
        key.removesuffix(".weight")
        for key, tensor in floats.items()
        if tensor.ndim > 1 and (key.endswith(".weight") or ".experts." in key)
    ]
    linear = [
        name for name in linear_layers(qplug.skeleton_of(model)) | linear_layers(model) if name not in schemes
    ]
    others = {*schemes, *expert_layers(model), *tables, *map(names.of, tables)}
    ignored = [name for name in (*linear, *map(names.of, linear), *matrices) if name not in others]
    heads = [name for name in layers if model.get_submodule(name) is model.get_output_embeddings()]
    formats = {scheme["format"] for scheme in schemes.values()}
    return {
        "quant_method": FORMAT,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        **groups_and_ignored(model, schemes, ignored, {*heads, *map(names.of, heads)}),
    }
