"""Which variants each layer may take in a target, at how many bytes, and which layers must take the same."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, nn

from qplug.codes import Codes
from qplug.compress.filters import LayerFilter
from qplug.compress.holders import opened
from qplug.compress.planning import plan_work
from qplug.compress.replace import PlannedVariant
from qplug.compress.summary import Summary
from qplug.compress.walk import Site, find_layers, names_of, weight_shape
from qplug.errors import PluginError
from qplug.layers.experts import Experts, stack_of
from qplug.layers.linear_and_conv import QuantizedLinear
from qplug.measure.memory import bits_per_weight
from qplug.records import Context, Skip
from qplug.results import BASELINE
from qplug.run.draft import compress_stand_in
from qplug.tune.globs import exact_glob, short_recipe
from qplug.tune.solver import Option
from qplug.tune.stand_ins import StandIns, sharing_copy
from qplug.tune.targets import Packed, Target, saved_bytes
from qplug.variants.recipe import Recipe
from qplug.weight_format import WeightFormat

# Every weight format takes a layer of this width as it is.
_ROUND_WIDTH = 256


@dataclass(frozen=True)
class Choice:
    """One variant on one layer.

    rounding: equal for choices that round equal rows alike. It is `None` where the weights do not tell the
        error, as for a backend that rounds its inputs too.
    is_fallback: whether the layer's width makes the variant take another's format.
    """

    planned: PlannedVariant
    packed: Packed
    rounding: Hashable | None
    is_fallback: bool

    @property
    def wants_hessian(self) -> bool:
        return "hessian" in self.planned.plan.statistics


class Menu:
    """Works on a copy of the model that shares its tensors, and whose experts and tables stay open.

    by_bits: whether a layer's bytes are those that `bits_per_weight` counts. No layer may then stay float,
        since that would take it out of the mean.
    """

    def __init__(self, model: nn.Module, target: Target, context: Context, *, by_bits: bool) -> None:
        self._target, self._context, self.by_bits = target, context, by_bits
        self.model = sharing_copy(model)
        opening = contextlib.ExitStack()
        opening.enter_context(opened(self.model, tables=True))
        weakref.finalize(self, opening.close)
        self.sites = find_layers(self.model)
        self.names = names_of(self.sites)
        self.choices: dict[str, dict[str, Choice]] = {}
        self._filter = LayerFilter(self.model, self.sites)
        self._stand_ins = StandIns(context.device)
        self._accepted: dict[str, set[str]] = {}
        self._bytes: dict[Hashable, int] = {}

    def offer(self, variant: str, for_tables: str | None = None) -> str | None:
        """Add a settled variant, and give the reason if it takes no layer.

        for_tables: the same variant with an option that makes it take tables and heads too. Only they get it.
        """
        summary, whole = Summary(), for_tables or variant
        work = plan_work(self._filter, whole, self._context, summary)
        self._accepted[whole] = set(work)
        if variant != whole:
            self._accepted[variant] = {
                name for name in work if not self._filter.is_embedding(self.sites[name])
            }
        small = {name: self._stand_ins.small(self.sites[name], planned) for name, planned in work.items()}
        summary.skipped |= {name: each.reason for name, each in small.items() if isinstance(each, Skip)}
        taken = {name: each for name, each in small.items() if not isinstance(each, Skip)}
        own = {name: self._own_bytes(self.sites[name], work[name], taken[name]) for name in taken}
        held = self._target.layer_bytes(whole, own)
        kinds: dict[Hashable, tuple[Hashable | None, bool]] = {}
        for name in filter(held.__contains__, taken):
            packed, planned = Packed((own if self.by_bits else held)[name], taken[name]), work[name]
            if (key := (taken[name], self._filter.is_embedding(self.sites[name]))) not in kinds:
                kinds[key] = self._kind(self.sites[name], planned, taken[name])
            text = variant if name in self._accepted[variant] else whole
            self.choices.setdefault(name, {})[text] = Choice(planned, packed, *kinds[key])
        if any(name in held for name in taken):
            return None
        return "it takes no layer: " + (", ".join(summary.counts().skipped) or "the model has none")

    @functools.cached_property
    def units(self) -> list[tuple[str, ...]]:
        """The groups of layers that take one variant, in the model's order. Ask only after the last offer."""
        joined = DisjointSet(name for name in self.sites if name in self.choices)
        sites = {name: self.sites[name] for name in joined}
        for group in (*self._stacks.values(), *self._target.fused(self.model, sites)):
            members = [name for name in group if name in joined]
            for name in members[1:]:
                joined.merge(members[0], name)
        units = defaultdict(list)
        for name in joined:
            units[joined[name]].append(name)
        return [tuple(unit) for unit in units.values()]

    @functools.cached_property
    def stack_sizes(self) -> dict[str, int]:
        """For each layer of an expert, how many layers its stack has."""
        return {name: len(stack) for stack in self._stacks.values() for name in stack}

    def weights(self, name: str) -> int:
        return math.prod(weight_shape(self.sites[name].module))

    def options(self, effects: Mapping[str, Mapping[str, float]]) -> list[Option]:
        """List what each unit may take, given effects by variant and layer. Absent ones count as zero."""
        options = []
        for unit in self.units:
            choices = [self.choices[name] for name in unit]
            floats = sum(self._target.float_bytes(self.sites[name]) for name in unit)
            shared = [variant for variant in choices[0] if all(variant in each for each in choices)]
            # Of equal options the solver takes the first, which should be named for the format that it has.
            for variant in sorted(shared, key=lambda variant: choices[0][variant].is_fallback):
                effect = sum(effects.get(variant, {}).get(name, 0) for name in unit)
                saving = floats - sum(each[variant].packed.bytes for each in choices)
                options.append(Option(unit[0], variant, unit, effect, saving))
            if not self.by_bits:
                options.append(Option(unit[0], BASELINE, unit, 0, 0))
        return options

    def size(self, chosen: Mapping[str, str]) -> float:
        """Give the mean bits of a choice of variants by layer, or else the most bytes of all its files."""
        layers = {name: self.choices[name][variant].packed for name, variant in chosen.items()}
        if self.by_bits:
            return 8 * sum(each.bytes for each in layers.values()) / sum(map(self.weights, layers))
        return self._target.total_bytes(layers)

    def recipe(self, chosen: Mapping[str, str]) -> Recipe:
        # A user's filter may part the experts of a stack, which then need lines of their own.
        experts = {
            name
            for stack in self._stacks.values()
            if all(len({name in names for name in stack}) == 1 for names in self._accepted.values())
            for name in stack
        }
        return short_recipe(self.names, chosen, self._accepted, experts)

    def round_rows(self, name: str, variant: str, rows: Tensor) -> Tensor:
        """Round FP32 rows [R, K] as the variant would this layer's without data. They return to the CPU."""
        planned, device = self.choices[name][variant].planned, self._context.device
        layer = compress_stand_in(self.sites[name], planned, device, rows.to(device))
        if not isinstance(layer, QuantizedLinear):
            raise PluginError(f"{variant} took the first rows of {name!r}, but not others like them")
        return layer.dequantize().cpu()

    @functools.cached_property
    def _stacks(self) -> dict[str, list[str]]:
        stacks = defaultdict(list)
        for name in self.sites:
            if isinstance(self.model.get_submodule(stack_of(name)), Experts):
                stacks[exact_glob(name, is_expert=True)].append(name)
        return stacks

    def _own_bytes(self, site: Site, planned: PlannedVariant, stand_in: nn.Module) -> int:
        if (key := (stand_in, weight_shape(site.module))) not in self._bytes:
            self._bytes[key] = self._stand_ins.measure(
                site, planned, _weight_bytes if self.by_bits else saved_bytes
            )
        return self._bytes[key]

    def _kind(self, site: Site, planned: PlannedVariant, stand_in: nn.Module) -> tuple[Hashable | None, bool]:
        """Give a choice's `rounding` and `is_fallback`."""
        features = weight_shape(site.module)[1]
        if (format := _format_of(stand_in)) is not None:
            probe = compress_stand_in(site, planned, self._context.device, torch.ones(1, _ROUND_WIDTH))
            own = _format_of(probe)
            is_fallback = own is not None and (own.levels, own.scales) != (format.levels, format.scales)
            return (format, features, planned.plan.statistics), is_fallback
        # A table has no input to round, and no call of its own in which a replacement could be tried.
        if isinstance(stand_in, QuantizedLinear) and self._filter.is_embedding(site):
            return (planned.resolved.plugin.name, features, *planned.options.items()), False
        return None, False


def _format_of(layer: nn.Module | Skip) -> WeightFormat | None:
    """Give the format of a layer that rounds nothing but its weights."""
    offer = getattr(layer, "export_codes", None)
    codes = offer() if offer and isinstance(layer, QuantizedLinear) else None
    is_plain = isinstance(codes, Codes) and not codes.rounds_inputs and codes.input_scale is None
    return codes.format if codes and is_plain else None


def _weight_bytes(layer: nn.Module) -> int:
    return round(bits_per_weight([layer], weights=8))
