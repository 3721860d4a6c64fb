"""A model's tensors and codes under the keys that descriptions know, each fetched only when it is written."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.gguf.description import Architecture
from qplug_export.gguf.places import Part
from qplug_export.parts import float_state
from qplug_export.smoothing import output_gains, scaled

_STACK = re.compile(r"(?P<experts>.*\.experts)\.(?P<role>gate_up_proj|down_proj)(?P<bias>_bias)?")
_GATE = re.compile(r".*\.experts\.\d+\.gate_proj\.weight")


@dataclass(frozen=True)
class Source:
    """One tensor of a model, or one expert's part of a stack.

    outline: has its shape, and its format or dtype. Only its first row need have the true values.
    load: gives it on the CPU.
    layer: the name of the compressed layer whose codes it is.
    """

    outline: Part
    load: Callable[[], Part]
    layer: str | None = None


def model_sources(
    model: Any, layers: Mapping[str, qplug.Codes], outlines: Mapping[str, qplug.Codes]
) -> dict[str, Source]:
    """Smoothing is folded away. A tensor is left out only if the configuration ties it to an equal one."""
    gains, sources = output_gains(model, outlines), {}

    def codes_of(name: str) -> qplug.Codes:
        codes = layers[name]
        return replace(codes, scales=scaled(codes.scales, gains.get(name)), input_scale=None)

    def floats_of(tensor: Tensor, owner: str) -> Source:
        return Source(tensor, lambda: scaled(tensor.cpu(), gains.get(owner)))

    for name, outline in outlines.items():
        # A compressed table holds its codes in a layer named "rows", which a tied head is too.
        key = f"{name.removesuffix('.rows')}.weight"
        sources[key] = Source(replace(outline, input_scale=None), functools.partial(codes_of, name), name)
        if (bias := model.get_submodule(name).bias) is not None:
            sources[f"{name}.bias"] = floats_of(bias.detach(), name)
    state, ties = float_state(model, outlines), model.get_expanded_tied_weights_keys(all_submodels=True)
    for key, tensor in state.items():
        owner = key.rpartition(".")[0]
        if (twin := state.get(ties.get(key))) is None or not _are_equal(twin, tensor):
            is_transposed = _STACK.fullmatch(key) and getattr(
                model.get_submodule(owner), "is_transposed", False
            )
            sources |= {name: floats_of(each, owner) for name, each in _by_expert(key, tensor, is_transposed)}
    return sources


def draft_sources(architecture: Architecture, unused: Mapping[str, Tensor]) -> dict[str, Source]:
    """Give those of the checkpoint's unloaded tensors that make up a block for multi-token prediction."""
    keys = {key: architecture.draft_key(key) for key in unused}
    tensors = {name: each for key, own in keys.items() if own for name, each in _by_expert(own, unused[key])}
    sources = {}
    for key in filter(_GATE.fullmatch, list(tensors)):
        if (up := key.replace("gate_proj", "up_proj")) in tensors:
            halves = [tensors.pop(key), tensors.pop(up)]
            outline = halves[0][:1].expand(sum(map(len, halves)), -1)
            sources[key.replace("gate_proj", "gate_up_proj")] = Source(
                outline, functools.partial(torch.cat, halves)
            )
    return sources | {key: Source(tensor, tensor.cpu) for key, tensor in tensors.items()}


def _by_expert(key: str, tensor: Tensor, is_transposed: object = False) -> Iterator[tuple[str, Tensor]]:
    """Yield a stack's views under the names that compressed experts have, and any other tensor as it is."""
    if (match := _STACK.fullmatch(key)) is None:
        yield key, tensor
        return
    role = f"{match['role']}.{'bias' if match['bias'] else 'weight'}"
    for index, part in enumerate(tensor.mT if is_transposed and not match["bias"] else tensor):
        yield f"{match['experts']}.{index}.{role}", part


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.is_meta or torch.equal(first, second.to(first.device))
