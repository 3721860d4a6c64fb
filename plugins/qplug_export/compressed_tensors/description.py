"""Tells the core what compressed-tensors holds of a model, and at how many bytes."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.compressed_tensors.companion_files import write_companions
from qplug_export.compressed_tensors.readers import reading_code, serving
from qplug_export.compressed_tensors.rules import INTEGERS, check_architecture, is_packed
from qplug_export.compressed_tensors.served_names import fused_layers
from qplug_export.compressed_tensors.stored_names import StoredNames
from qplug_export.experts import holders, is_expert, stacks
from qplug_export.parts import float_state
from qplug_export.skeleton import linear_layers
from qplug_export.towers import tower_globs

# These bound what a tensor, or those of a compressed layer, add to the header, the index and the config.
MAX_TENSOR_ENTRY_BYTES = 500
MAX_LAYER_ENTRY_BYTES = 1200
MAX_SCHEMES_BYTES = 4096


def describe(model: Any, companions: Mapping[str, Any]) -> qplug.ExportFormat:
    check_architecture(model, companions)
    layers = [name for name in linear_layers(model) if not is_expert(name)]
    has_experts = stacks(model) or holders(model) or len(layers) < len(linear_layers(model))
    splits_experts = stacks(model) and StoredNames(model, ()).splits_experts
    return qplug.ExportFormat(
        variants=INTEGERS,
        layer_bytes=functools.partial(layer_bytes, dtype=model.dtype),
        float_bytes=functools.partial(float_bytes, model, companions),
        fused=[parts for parts, _ in fused_layers(layers)] + [["*.experts.*"]] * bool(has_experts),
        float_layers=tower_globs(model),
        serving=serving(model),
        copied_on_disk=["codes", "experts"] if splits_experts else ["codes"],
    )


def layer_bytes(weight: qplug.Codes | Tensor, dtype: torch.dtype) -> int:
    """Give the most bytes that a weight [N, K] adds to the export of a model of this dtype."""
    if isinstance(weight, Tensor):
        return weight.nbytes
    format, (outputs, features) = weight.format, weight.values.shape
    scale_bytes = 4 if not is_packed(weight) else 1 if format.scale_bits <= 8 else dtype.itemsize
    rows = -(-outputs // format.group) if weight.rounds_inputs and format.group else outputs
    codes = outputs * -(-features * format.bits // 32) * 4
    zero_points = (-(-outputs * format.bits // 32) + 1) * 4 if format.zero_point else 0
    return codes + (rows * scale_bytes + zero_points) * weight.scales.shape[1] + MAX_LAYER_ENTRY_BYTES


def float_bytes(model: Any, companions: Mapping[str, Any]) -> int:
    """Give the most bytes of the export with no layer compressed."""
    state, unused = float_state(model, ()), companions.get("unused_tensors", {})
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    kept = {
        key: each
        for key, each in state.items()
        if tied.get(key) not in state or not each.is_set_to(state[tied[key]])
    }
    stacked = sum(2 * len(each) for key, each in kept.items() if each.ndim == 3 and "experts" in key)
    with tempfile.TemporaryDirectory() as folder:
        write_companions(model, companions, Path(folder), None)
        others = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    entries = (len(kept) + len(unused) + stacked) * MAX_TENSOR_ENTRY_BYTES + MAX_SCHEMES_BYTES
    others += len(reading_code()) if stacked or holders(model) else 0
    return sum(each.nbytes for each in (*kept.values(), *unused.values())) + others + entries
