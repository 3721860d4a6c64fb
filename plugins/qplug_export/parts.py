"""Lists a compressed model's tensors and codes under the names that its float weights have."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.experts import restacked
from qplug_export.smoothing import output_gains, scaled


def outlines_of(layers: Mapping[str, qplug.Codes]) -> dict[str, qplug.Codes]:
    """Repeat each layer's first row over its shape, so that checks need not unpack it again."""
    return {
        name: codes.map_rows(lambda rows: rows[:1].clone().expand(rows.shape))
        for name, codes in layers.items()
    }


def float_state(model: Any, layers: Collection[str]) -> dict[str, Tensor]:
    """Give the model's state outside the compressed layers."""
    compressed = set(map(model.get_submodule, layers))
    modules = model.named_modules(remove_duplicate=False)
    inner = tuple(f"{name}." for name, module in modules if module in compressed)
    state = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(inner)}
    return restacked(model, state, layers)


def exported_parts(
    model: Any, layers: Mapping[str, qplug.Codes], outlines: Mapping[str, qplug.Codes]
) -> Iterator[tuple[str, Tensor | qplug.Codes]]:
    """Yield the model's state on the CPU, with each compressed layer's codes as its `weight`.

    Smoothing is folded away. A tensor is left out only if the configuration ties it to one of equal values.
    """
    gains = output_gains(model, outlines)
    for name in layers:
        codes = replace(layers[name], input_scale=None)
        # A compressed table holds its codes in a layer named "rows", which a tied head is too.
        yield (
            f"{name.removesuffix('.rows')}.weight",
            replace(codes, scales=scaled(codes.scales, gains.get(name))),
        )
        if (bias := model.get_submodule(name).bias) is not None:
            yield f"{name}.bias", scaled(bias.detach().cpu(), gains.get(name))
    state = float_state(model, layers)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for key, tensor in state.items():
        source = state.get(ties.get(key))
        if source is None or not torch.equal(source, tensor.to(source.device)):
            yield key, scaled(tensor.cpu(), gains.get(key.rpartition(".")[0]))
