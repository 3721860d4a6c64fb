"""Has a backend compress layers, and fits each result to its layer's place."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from qplug.compress.filters import parent_reads_weight
from qplug.compress.memory import is_mapped
from qplug.compress.walk import PlainLayer, Site, inherit, plain_layer
from qplug.errors import PluginError, UsageError
from qplug.layers.foreign_linear import make_drop_in
from qplug.layers.label import LayerLabel, compressed_layers, set_label, spell_options
from qplug.layers.padded_encoder import keep_padding
from qplug.layers.weight_lookup import allow_weight_lookup
from qplug.records import Context, Plan, Skip, Statistics
from qplug.registry import FUSIONS, load_plugin, plugin_names
from qplug.variants.resolve import ResolvedVariant


@dataclass(frozen=True)
class PlannedVariant:
    """A variant with its automatic options settled for one device."""

    resolved: ResolvedVariant
    plan: Plan

    @functools.cached_property
    def options(self) -> Mapping[str, str]:
        return spell_options(self.plan.options)

    @functools.cached_property
    def takes_batches(self) -> bool:
        return bool(self.resolved.plugin.implementations("qplug_quantize_layers"))


def require_layer_backend(resolved: ResolvedVariant) -> None:
    name = resolved.plugin.name
    if resolved.exports:
        raise UsageError(f"{name} exports whole models; use `qplug quantize --backend {name} --out DIR`")
    if resolved.missing:
        raise UsageError(f"{name} {resolved.missing}")


def plan_variant(resolved: ResolvedVariant, context: Context) -> PlannedVariant | Skip:
    require_layer_backend(resolved)
    name = resolved.plugin.name
    plan = resolved.plugin.hook.qplug_plan_backend(options=resolved.options, context=context)
    if isinstance(plan, Skip):
        return plan
    if plan is None:
        plan = Plan(resolved.options, resolved.description.statistics)
    if not isinstance(plan, Plan):
        raise PluginError(f"qplug_plan_backend of {name!r} must return a qplug.Plan, a qplug.Skip or None")
    return PlannedVariant(resolved, plan if context.calibrated else replace(plan, statistics=()))


def compress_layer(
    site: Site, variant: PlannedVariant, statistics: Statistics | None, device: torch.device | None = None
) -> nn.Module | Skip:
    """A module for `site.put`, made on `device` and moved back. The model is unchanged."""
    offer = _Offer(site, variant, device)
    with _backend_modes():
        result = _ask_backend(site, offer.layer, variant, statistics)
    return offer.accept(result)


def compress_layers(
    sites: Sequence[Site],
    variant: PlannedVariant,
    statistics: Sequence[Statistics | None],
    device: torch.device | None = None,
) -> list[nn.Module | Skip]:
    """Do as `compress_layer` does for layers of one shape, of which all or none have statistics."""
    plugin = variant.resolved.plugin
    if len(sites) > 1 and not any(site.stored_tensors(plugin.name) for site in sites):
        offers = [_Offer(site, variant, device) for site in sites]
        with _backend_modes():
            results = plugin.hook.qplug_quantize_layers(
                layers=[offer.layer for offer in offers],
                names=[site.name for site in sites],
                options=variant.plan.options,
                statistics=_stacked([_asked_for(each, variant.plan) for each in statistics if each]),
            )
        if results is not None:
            if not isinstance(results, list | tuple) or len(results) != len(offers):
                raise PluginError("qplug_quantize_layers must return a list with one result for each layer")
            return [offer.accept(result) for offer, result in zip(offers, results, strict=True)]
    return [compress_layer(site, variant, own, device) for site, own in zip(sites, statistics, strict=True)]


class _Offer:
    """Holds a plain layer for a backend, and what it takes to fit the backend's answer to the site."""

    def __init__(self, site: Site, variant: PlannedVariant, device: torch.device | None) -> None:
        self._site, self.layer = site, plain_layer(site.module)
        self._home = None if device is None else self.layer.weight.device
        if device is not None:
            self.layer.to(device)
        # A backend may work in place, and a file may be mapped read-only or serve another model too.
        if is_mapped(self.layer.weight):
            self.layer.weight.data = self.layer.weight.detach().clone()
        self._given = _signature(self.layer)
        self._label = LayerLabel.of(self.layer, variant.resolved.plugin.name, dict(variant.options))

    def accept(self, result: object) -> nn.Module | Skip:
        if isinstance(result, Skip):
            return result
        if result is None or (result is self.layer and self._is_unchanged()):
            return Skip("the backend left it unchanged")
        if not isinstance(result, nn.Module):
            kind = type(result).__name__
            raise PluginError(f"qplug_quantize_layer must return an nn.Module or a qplug.Skip, not {kind}")
        fit(result, self._site, self.layer, self._label)
        if parent_reads_weight(self._site) and not _shows_float_weight(result, self._label):
            return Skip("its parent reads .weight, which the replacement does not give as floats")
        return result if self._home is None else result.to(self._home)

    def _is_unchanged(self) -> bool:
        identity, sums = _signature(self.layer)
        return identity == self._given[0] and torch.equal(sums, self._given[1])


@contextmanager
def _backend_modes() -> Iterator[None]:
    # Tensors made under inference mode would refuse load_state_dict ever after.
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


def _stacked(statistics: Sequence[Statistics]) -> Statistics | None:
    if not statistics:
        return None
    tensors: dict[str, Any] = {
        name: torch.stack([getattr(each, name) for each in statistics])
        for name, value in vars(statistics[0]).items()
        if isinstance(value, torch.Tensor)
    }
    return Statistics(**tensors, samples=min(each.samples or 0 for each in statistics))


def fit(replacement: nn.Module, site: Site, layer: PlainLayer, label: LayerLabel) -> None:
    """Label a backend's module, and give it what the model expects of the layer at `site`."""
    if isinstance(layer, nn.Linear):
        make_drop_in(replacement, layer)
    inherit(replacement, site.module)
    set_label(replacement, label)


def fuse_model(model: nn.Module) -> None:
    """Ready the modules around compressed layers, and hand the model to fusion plugins if a layer asks."""
    allow_weight_lookup(model)
    keep_padding(model)
    if any(getattr(layer, "fusable", False) for _, layer, _ in compressed_layers(model)):
        for name in plugin_names(FUSIONS):
            load_plugin(FUSIONS, name).hook.qplug_fuse_model(model=model)


def _signature(layer: PlainLayer) -> tuple[tuple[int, int], torch.Tensor]:
    """Changes with the weight. The row sums show a write through `.data`, which torch does not count."""
    weight = layer.weight
    return (weight.data_ptr(), weight._version), weight.detach().sum(1)


def _ask_backend(
    site: Site, layer: PlainLayer, variant: PlannedVariant, statistics: Statistics | None
) -> object:
    plugin, options = variant.resolved.plugin, variant.plan.options
    if read := site.stored_tensors(plugin.name):
        tensors = {name: tensor.to(layer.weight.device) for name, tensor in read().items()}
        return plugin.hook.qplug_load_layer(layer=layer, name=site.name, options=options, tensors=tensors)
    statistics = statistics and _asked_for(statistics, variant.plan)
    return plugin.hook.qplug_quantize_layer(
        layer=layer, name=site.name, options=options, statistics=statistics
    )


def _asked_for(statistics: Statistics, plan: Plan) -> Statistics:
    """A recipe's variants share one calibration pass, but each sees only what it would have seen alone."""
    if "hessian" not in plan.statistics:
        statistics = replace(statistics, hessian=None, first=None)
    if "amax" not in plan.statistics:
        statistics = replace(statistics, amax=None, weight_amax=None, mean=None)
    return statistics


def _shows_float_weight(module: nn.Module, label: LayerLabel) -> bool:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, torch.Tensor):
        return False
    return weight.is_floating_point() and weight.element_size() > 1 and weight.shape == label.shape
