"""Finds the backend whose layer holds another tool's codes as they are."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qplug.codes import Codes
from qplug.compress.replace import fit
from qplug.compress.walk import Site, weight_shape
from qplug.errors import CheckpointError, one_line
from qplug.layers.label import READ, LayerLabel, make_layer, spell_options
from qplug.registry import BACKENDS, Plugin, load_plugins
from qplug.variants.resolve import resolve_variant


class Adopter:
    """Puts layers made of codes into one model, on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._resolve = functools.cache(resolve_variant)

    @functools.cached_property
    def _backends(self) -> list[Plugin]:
        plugins = (each for each in load_plugins(BACKENDS) if isinstance(each, Plugin))
        return [plugin for plugin in plugins if plugin.implements("qplug_adopt_codes")]

    def adopt(self, site: Site, codes: Codes, stored_name: str) -> None:
        """Replace the site's layer, whose weight is on the meta device and whose bias has been read."""
        original, shape = site.module, weight_shape(site.module)
        if codes.values.shape != shape:
            raise misshapen(stored_name, codes.values.shape, shape)
        weight = torch.empty(shape, dtype=original.get_parameter("weight").dtype, device="meta")
        layer: Any = make_layer(nn.Parameter(weight), original._parameters.get("bias"), {}).eval()
        tensors: dict[str, Any] = {
            name: each.to(self._device) for name, each in vars(codes).items() if isinstance(each, Tensor)
        }
        variant, module = self._ask(layer, replace(codes, **tensors), stored_name)
        resolved = self._resolve(variant)
        options = spell_options(resolved.options) | {READ: "true"}
        fit(module, site, layer, LayerLabel.of(layer, resolved.plugin.name, options))
        site.put(module)

    def _ask(self, layer: nn.Linear, codes: Codes, stored_name: str) -> tuple[str, nn.Module]:
        for plugin in self._backends:
            try:
                answer: tuple[str, nn.Module] | None = plugin.hook.qplug_adopt_codes(layer=layer, codes=codes)
            except ValueError as error:
                raise CheckpointError(
                    f"{plugin.name} cannot hold {stored_name!r}: {one_line(error)}"
                ) from error
            if answer is not None:
                return answer
        numbers = f"{codes.bits}-bit {'integers' if codes.format.is_integer else 'floats'}"
        groups = f"groups of {codes.group}" if codes.group else "whole rows"
        inputs = ", with inputs that are rounded too" * codes.rounds_inputs
        raise CheckpointError(f"no installed backend holds {stored_name!r}: {numbers} in {groups}{inputs}")


def misshapen(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> CheckpointError:
    return CheckpointError(
        f"{name!r} has the shape {list(found)}, but the configuration needs {list(wanted)}"
    )
