"""What compressed-tensors can hold, and in which scheme."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

import qplug
from qplug_export.advice import MAX_FLOAT_SHARE, Rules, globs_for, joined
from qplug_export.compressed_tensors.schemes import scheme_of
from qplug_export.compressed_tensors.served_names import Scheme, fused_layers
from qplug_export.experts import expert_layers, has_halves, holder_of, is_expert, stacks
from qplug_export.refusal import SAVE_INSTEAD, require_plain_transformer
from qplug_export.skeleton import (
    check_fits_skeleton,
    layers_read_on_loading,
    linear_layers,
    tied_layers,
)
from qplug_export.smoothing import foldable_options, output_gains

FORMAT = "compressed-tensors"
MIN_GROUP = 32
INTEGERS = ("int2", "int3", "int4", "int5", "int6", "int8-weights")
_PACKED = (*INTEGERS, "nvfp4", "mxfp4")
_COMPANIONS = ("tokenizer", "processor", "unused_tensors", "example_inputs")


def check_architecture(model: Any, companions: Mapping[str, Any]) -> None:
    """Raise `UsageError` for what no variant would mend."""
    require_plain_transformer(FORMAT, model)
    # A compressed layer keeps the `nf` of the Conv1D that it replaced.
    if any(isinstance(module, Conv1D) or hasattr(module, "nf") for module in model.modules()):
        raise qplug.UsageError(f"{FORMAT} has no scheme for GPT-2's Conv1D layers; {SAVE_INSTEAD}")
    if unknown := companions.keys() - set(_COMPANIONS):
        raise qplug.UsageError(f"{FORMAT} has no place for the {min(unknown)}; {SAVE_INSTEAD}")


def misfits(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, str]:
    """Give the reason for each layer that is in the way. Raises `FormatError` if float ones would not do."""
    skeleton = qplug.skeleton_of(model)
    check_fits_skeleton(model, layers, skeleton)
    if any(isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding) for name in layers):
        raise qplug.FormatError("transformers cannot read a compressed embedding table from it")
    schemes = schemes_of(layers)
    _check_experts(model, layers, schemes)
    packed = {name for name, codes in layers.items() if is_packed(codes)}
    reasons = {
        name: f"its groups do not divide the {features} features of {name!r}"
        for name, codes in layers.items()
        if (features := codes.values.shape[1]) % (codes.group or (8 if name in packed else 1))
    }
    for name in layers_read_on_loading(skeleton) if packed else ():
        if name in packed:
            reasons[name] = f"transformers cannot load {name!r} of {type(model).__name__} as a packed layer"
    for name in tied_layers(skeleton):
        if name in layers:
            reasons[name] = f"transformers ties {name!r} to another layer, which it can do only with floats"
    for parts, _ in fused_layers(linear_layers(skeleton)):
        held = [None if name in reasons else schemes.get(name) for name in parts]
        if other := next((name for name, each in zip(parts, held, strict=True) if each != held[0]), None):
            reason = f"vLLM runs {parts[0]!r} and {other!r} as one layer, but they differ"
            reasons |= {name: reasons.get(name, reason) for name in parts}
    if not reasons:
        output_gains(model, layers)
    return reasons


def is_packed(codes: qplug.Codes) -> bool:
    """Return whether it becomes `weight_packed`. FP8, and INT8 with rounded inputs, keep a `weight`."""
    return not codes.rounds_inputs and codes.format.levels != qplug.E4M3


def schemes_of(layers: Mapping[str, qplug.Codes]) -> dict[str, Scheme]:
    groups, schemes = stored_groups(layers), {}
    for name, codes in layers.items():
        if codes.input_order is not None:
            raise qplug.FormatError(f"it has no scheme for the reordered features of {name!r}")
        if (scheme := scheme_of(replace(codes.format, group=groups[name]), codes.rounds_inputs)) is None:
            raise qplug.FormatError(f"it has no scheme for the number format of {name!r}")
        schemes[name] = scheme
    return schemes


def stored_groups(layers: Mapping[str, qplug.Codes]) -> dict[str, int | None]:
    """All experts have one scheme, so those of wider groups repeat their scales, which changes no weight."""
    groups = {name: codes.group for name, codes in layers.items()}
    experts = [
        name for name, codes in layers.items() if is_expert(name) and codes.group and codes.format.is_integer
    ]
    return groups | dict.fromkeys(experts, math.gcd(*(groups[name] or 0 for name in experts)))


def _check_experts(model: Any, layers: Mapping[str, qplug.Codes], schemes: Mapping[str, Scheme]) -> None:
    experts = [name for name in layers if is_expert(name)]
    if odd := [name for name in expert_layers(model) if name in layers and not is_expert(name)]:
        raise qplug.FormatError(f"its readers have no name for {odd[0]!r}")
    if not experts:
        return
    if stacks(model) or any(name not in layers for name in expert_layers(model)):
        raise qplug.FormatError("it needs all experts compressed, or none")
    if any(schemes[name] != schemes[experts[0]] for name in experts):
        raise qplug.FormatError("its readers take one scheme for all experts, but they differ")
    for name in experts:
        codes, is_split = layers[name], name.endswith(".gate_up_proj") and has_halves(holder_of(model, name))
        if is_split and codes.rounds_inputs and codes.group and not _has_whole_halves(codes):
            raise qplug.FormatError(f"the gate and the up projection of {name!r} meet inside a block")


def _has_whole_halves(codes: qplug.Codes) -> bool:
    rows, block = len(codes.values), codes.group or 1
    return rows <= block or rows // 2 % block == 0


def _options(model: Any, backend: str, options: Any, core: Mapping[str, str]) -> dict[str, str]:
    needed = {} if core.get("embeddings", "false") == "false" else {"embeddings": "false"}
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        needed["layers"] = "linear"
    if backend in INTEGERS:
        needed |= _group_of_experts(model, getattr(options, "group", 128))
    if backend in _PACKED and (
        unreadable := _few_unreadable(qplug.skeleton_of(model), core.get("exclude", ""))
    ):
        needed["exclude"] = joined(core.get("exclude"), *unreadable)
    return needed | ({"rotate": "false", **foldable_options(model, options)} if backend == "dense" else {})


def _group_of_experts(model: Any, group: int | str) -> dict[str, str]:
    """The experts are stored in the narrowest of their groups, so they may as well be rounded in it."""
    features = {model.get_submodule(name).in_features for name in expert_layers(model)}
    features.update(size for each in stacks(model).values() for size in each.down_proj.shape[1:])
    if not features or isinstance(group, str) or (common := math.gcd(group, *features)) < MIN_GROUP:
        return {}
    return {"group": str(common)}


def _few_unreadable(skeleton: Any, excluded: str) -> list[str]:
    """Give globs for the layers that transformers cannot load packed, unless they are most of the work."""
    head, globs = skeleton.get_output_embeddings(), excluded.split("+")
    layers = {
        name: layer
        for name, layer in linear_layers(skeleton).items()
        if layer is not head and not any(fnmatchcase(name, glob) for glob in globs)
    }
    unreadable = _with_fused(layers, set(layers_read_on_loading(skeleton)))
    total = sum(each.weight.numel() for each in layers.values())
    total += sum(each.numel() for stack in stacks(skeleton).values() for each in stack.parameters())
    is_few = sum(layers[name].weight.numel() for name in unreadable) <= MAX_FLOAT_SHARE * total
    return list(globs_for(dict.fromkeys(unreadable, ""), skeleton)) if is_few else []


def _unfit(skeleton: Any, backend: str) -> list[str]:
    layers, unfit = linear_layers(skeleton), set(tied_layers(skeleton))
    if backend in _PACKED:
        unfit.update(name for name, layer in layers.items() if layer.in_features % MIN_GROUP)
        unfit.update(layers_read_on_loading(skeleton))
    return _with_fused(layers, unfit)


def _with_fused(layers: Mapping[str, nn.Linear], names: set[str]) -> list[str]:
    """Add the layers that run as one with any of the named."""
    joined = {name for parts, _ in fused_layers(layers) if not names.isdisjoint(parts) for name in parts}
    return [name for name in layers if name in names or name in joined]


RULES = Rules(FORMAT, ("int4", "dense", "fp8"), _options, _unfit, also=(*_PACKED, "fp8-weights"))
