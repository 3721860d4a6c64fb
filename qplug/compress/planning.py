"""Decides which variant compresses each layer, before any is changed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from qplug.compress.calibration.source import MoreNoise
from qplug.compress.coverage import ALREADY_COMPRESSED, unsupported_layers
from qplug.compress.filters import LayerFilter
from qplug.compress.replace import PlannedVariant, plan_variant
from qplug.compress.summary import Summary
from qplug.compress.walk import Site, names_of
from qplug.errors import UsageError
from qplug.layers.label import READ, label_of, spell_options
from qplug.layers.table import Table
from qplug.records import Calibration, Context, Skip
from qplug.variants.globs import LayerNames
from qplug.variants.options import describe_options
from qplug.variants.recipe import Recipe, read_recipe
from qplug.variants.resolve import ResolvedVariant, resolve_variant
from qplug.variants.syntax import Variant

VariantLike = str | Variant | ResolvedVariant | Recipe | os.PathLike[str]

# What holds embedding tables and output heads. A table has no input to smooth.
_ROWS = "dense:smooth=false"


def takes_embeddings(variant: VariantLike) -> bool:
    variant = read_variant(variant)
    variants = map(resolve_variant, variant.variants) if isinstance(variant, Recipe) else [variant]
    return any(each.core.embeddings for each in variants)


def read_variant(variant: VariantLike) -> ResolvedVariant | Recipe:
    """Reads a recipe's file or finds a variant's plugin. What it returns passes through it at no cost."""
    if isinstance(variant, os.PathLike) or (isinstance(variant, str) and variant.endswith(".toml")):
        return read_recipe(variant)
    if isinstance(variant, ResolvedVariant | Recipe):
        return variant
    if not isinstance(variant, str | Variant) or (isinstance(variant, str) and "," in variant):
        raise UsageError(f'give one variant, such as "dense", not {variant!r}; qplug.compare takes several')
    return resolve_variant(variant)


def _assign(
    variant: VariantLike, known_as: LayerNames, summary: Summary
) -> list[tuple[ResolvedVariant, list[str]]]:
    """Each variant with the names of the layers that are meant for it."""
    names = known_as.layers
    variant = read_variant(variant)
    if isinstance(variant, Recipe):
        chosen = variant.assign(known_as)
        summary.skipped.update({name: "left alone by the recipe" for name in names if name not in chosen})
        summary.warnings += tuple(
            f"later lines of the recipe override all of {glob!r}" for glob in variant.overridden(known_as)
        )
        summary.warnings += _idle_globs(known_as, variant.layers)
        return [
            (resolve_variant(text), [name for name in chosen if chosen[name] == text])
            for text in variant.variants
        ]
    return [(variant, names)]


def _plan_rows(resolved: ResolvedVariant, context: Context) -> PlannedVariant | Skip:
    """For a variant's tables and head. Its `kernel`, `rotate` and `fuse` hold for those too."""
    offered = describe_options(resolve_variant(_ROWS).description.options)
    kernels = next(option.choices for option in offered if option.name == "kernel")
    options = {
        name: value
        for name, value in resolved.variant.options.items()
        if name in ("rotate", "fuse") or (name == "kernel" and value in kernels)
    }
    if resolved.core.embeddings == "unrotated":
        options["rotate"] = "false"
    return plan_variant(resolve_variant(":".join([_ROWS, *map("=".join, options.items())])), context)


def variants_in(variant: VariantLike, sites: Mapping[str, Site]) -> list[ResolvedVariant]:
    return [resolved for resolved, names in _assign(variant, names_of(sites), Summary()) if names]


def _idle_globs(known_as: LayerNames, joined: Iterable[str | None]) -> tuple[str, ...]:
    idle = (glob for globs in joined if globs for glob in known_as.idle(globs))
    return tuple(f"the glob {glob!r} matches no layer" for glob in idle)


def _plan_for_random_data(
    resolved: ResolvedVariant, context: Context, data: Calibration
) -> PlannedVariant | Skip:
    """Plan as if there were no data, unless the backend makes no plans, and so shows no way without it."""
    may_insist = isinstance(data, MoreNoise)
    if resolved.core.recover and not may_insist:
        return Skip("recover= needs calibration data; pass some, or leave it out")
    with_data = plan_variant(resolved, context)
    if not resolved.plugin.implements("qplug_plan_backend"):
        return with_data
    without = plan_variant(resolved, replace(context, calibrated=False))
    return with_data if may_insist and isinstance(without, Skip) else without


def _has_no_input(site: Site) -> bool:
    """Whether it is an embedding table that is not also the head."""
    return site.is_table and all(isinstance(parent, Table) for parent, _ in site.places)


def _is_read_as(site: Site, resolved: ResolvedVariant) -> bool:
    """Whether another tool's codes are in the variant already, so that rounding again would only lose."""
    label = label_of(site.module)
    own = spell_options(resolved.options) | {READ: "true"}
    return label is not None and (label.backend, label.options) == (resolved.plugin.name, own)


def plan_work(
    layer_filter: LayerFilter,
    variant: VariantLike,
    context: Context,
    summary: Summary,
    *,
    random_data: Calibration | None = None,
) -> dict[str, PlannedVariant]:
    """Give the variant for each layer that passes the filters, in order. The others go in the summary.

    random_data: the calibration data if it is random, and so can do more harm than having none.
    """
    sites, known_as = layer_filter.sites, names_of(layer_filter.sites)
    work: dict[str, PlannedVariant] = {}
    for resolved, names in _assign(variant, known_as, summary):
        if random_data is None:
            planned = plan_variant(resolved, context)
        else:
            planned = _plan_for_random_data(resolved, context, random_data)
        if isinstance(planned, Skip):
            summary.skipped.update(dict.fromkeys(names, planned.reason))
            continue
        summary.notes += tuple(note for note in planned.plan.notes if note not in summary.notes)
        summary.warnings += _idle_globs(known_as, (resolved.core.include, resolved.core.exclude))
        for name in names:
            if reason := layer_filter.reason_to_skip(sites[name], resolved.core):
                summary.skipped[name] = reason
            elif _is_read_as(sites[name], resolved):
                summary.skipped[name] = ALREADY_COMPRESSED
            elif resolved.core.embeddings in (True, "unrotated") and layer_filter.is_embedding(sites[name]):
                if isinstance(rows := _plan_rows(resolved, context), Skip):
                    summary.skipped[name] = rows.reason
                else:
                    work[name] = rows
            elif sites[name].stored_tensors(resolved.plugin.name) or _has_no_input(sites[name]):
                work[name] = replace(planned, plan=replace(planned.plan, statistics=()))
            else:
                work[name] = planned
    summary.skipped.update(unsupported_layers(layer_filter.model))
    return {name: work[name] for name in sites if name in work}
