"""What compressed-tensors can hold, and in which scheme."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

import qplug
from qplug_export.advice import Rules
from qplug_export.experts import MIN_GROUP, check_experts, expert_layers, expert_options, stored_apart
from qplug_export.refusal import SAVE_INSTEAD, require_plain_transformer
from qplug_export.served_names import Scheme, check_one_scheme_for_experts, fused_layers
from qplug_export.skeleton import (
    check_fits_skeleton,
    layers_read_on_loading,
    linear_layers,
    skeleton_of,
    tied_layers,
)
from qplug_export.smoothing import foldable_options, output_gains

FORMAT = "compressed-tensors"
_COMPANIONS = ("tokenizer", "processor", "unused_tensors")
# Each format that has a scheme, by its levels and whether it rounds its inputs: the storage and the type.
_SCHEMES = {
    (range(-8, 8), False): ("pack-quantized", "int"),
    (range(-128, 128), False): ("pack-quantized", "int"),
    (range(-128, 128), True): ("int-quantized", "int"),
    (qplug.E4M3, True): ("float-quantized", "float"),
}


def check_architecture(model: Any, companions: Mapping[str, Any]) -> None:
    """Raise `UsageError` for what no variant would mend."""
    require_plain_transformer(FORMAT, model)
    # A compressed layer keeps the `nf` of the Conv1D that it replaced.
    if any(isinstance(module, Conv1D) or hasattr(module, "nf") for module in model.modules()):
        raise qplug.UsageError(f"{FORMAT} has no scheme for GPT-2's Conv1D layers; {SAVE_INSTEAD}")
    naming_model(model)
    if unknown := companions.keys() - set(_COMPANIONS):
        raise qplug.UsageError(f"{FORMAT} has no place for the {min(unknown)}; {SAVE_INSTEAD}")


def naming_model(model: Any) -> Any:
    """Give the model for which `revert_weight_conversion` gives the stored names. No layer may be renamed.

    A skeleton gives those of the architecture's first checkpoints, which the servers know best. A loaded
    model gives those of its own checkpoint.
    """
    skeleton = skeleton_of(model)
    names = {f"{name}.weight": torch.empty(0) for name in linear_layers(skeleton)}
    for candidate in (skeleton, model):
        if not (renamed := names.keys() - revert_weight_conversion(candidate, names).keys()):
            return candidate
    raise qplug.UsageError(
        f"other runtimes know {min(renamed)!r} of {type(model).__name__} by another name, which qplug "
        f"cannot give it in {FORMAT}; {SAVE_INSTEAD}"
    )


def misfits(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, str]:
    """Give the reason for each layer that is in the way. Raises `FormatError` if float ones would not do."""
    skeleton = skeleton_of(model)
    check_fits_skeleton(model, layers, skeleton)
    if any(isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding) for name in layers):
        raise qplug.FormatError("transformers cannot read a compressed embedding table from it")
    check_experts(model, layers)
    schemes = schemes_of(model, layers)
    check_one_scheme_for_experts(schemes)
    packed = [name for name, codes in layers.items() if not codes.rounds_inputs]
    reasons = {
        name: f"its groups do not divide the {features} features of {name!r}"
        for name in packed
        if (features := layers[name].values.shape[1]) % (layers[name].group or 8)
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


def schemes_of(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, Scheme]:
    """Give the scheme of each layer by its stored name."""
    experts = set(expert_layers(model))
    return {
        name: _scheme(name, part)
        for layer, codes in layers.items()
        for name, part in (stored_apart(model, layer, codes) if layer in experts else [(layer, codes)])
    }


def _scheme(name: str, codes: qplug.Codes) -> Scheme:
    known = _SCHEMES.get((codes.format.levels, codes.rounds_inputs))
    if known is None or codes.format.zero_point or (codes.rounds_inputs and codes.group):
        raise qplug.FormatError(f"it has no scheme for the number format of {name!r}")
    numbers = {"num_bits": codes.bits, "type": known[1], "symmetric": True}
    strategy = {"strategy": "group", "group_size": codes.group} if codes.group else {"strategy": "channel"}
    inputs = {"input_activations": numbers | {"strategy": "token", "dynamic": True}}
    scheme = {"format": known[0], "weights": numbers | strategy | {"dynamic": False}}
    return scheme | inputs if codes.rounds_inputs else scheme


def _options(model: Any, backend: str, options: Any, core: Mapping[str, str]) -> dict[str, str]:
    needed = {} if core.get("embeddings", "false") == "false" else {"embeddings": "false"}
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        needed["layers"] = "linear"
    needed |= expert_options(model, backend, options, core.get("exclude"))
    return needed | ({"rotate": "false", **foldable_options(model, options)} if backend == "dense" else {})


def _unfit(skeleton: Any, backend: str) -> list[str]:
    layers, unfit = linear_layers(skeleton), set(tied_layers(skeleton))
    if backend == "int4":
        unfit.update(name for name, layer in layers.items() if layer.in_features % MIN_GROUP)
        unfit.update(layers_read_on_loading(skeleton))
    for parts, _ in fused_layers(layers):
        unfit.update(() if unfit.isdisjoint(parts) else parts)
    return [name for name in layers if name in unfit]


RULES = Rules(FORMAT, ("int4", "dense", "fp8"), _options, _unfit)
