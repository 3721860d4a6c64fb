"""Fits a variant to an export format before any work is done, or refuses it with one that fits."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from qplug.checkpoint.exporting import describe_format, settle_variant
from qplug.checkpoint.model_card import MAX_CARD_BYTES
from qplug.checkpoint.ties import true_ties
from qplug.compress.holders import opened
from qplug.compress.walk import find_layers, names_of
from qplug.errors import FormatError, UsageError
from qplug.export_format import ExportFormat
from qplug.layers.label import compressed_layers
from qplug.measure.metrics import percent
from qplug.records import Context
from qplug.registry import Plugin
from qplug.results import BASELINE
from qplug.run.draft import asked_for, draft_of, outlines_of
from qplug.run.inspection import UNCOMPRESSED
from qplug.variants.recipe import Recipe
from qplug.variants.syntax import parse_variant

# If more of the weights are in the way, the format is asked for another backend.
MAX_MISFIT_SHARE = 0.5
# If more of the bytes that a variant asks for would stay float, the export is refused.
MAX_FLOAT_SHARE = 0.5
# The options of a variant that hold for the layers which a format gives another one too.
_PASSED_ON = ("include", "exclude", "min_k", "layers", "protect", "embeddings", "method", "recover")


@dataclass(frozen=True)
class ExportPlanner:
    plugin: Plugin
    model: nn.Module
    companions: Mapping[str, Any]
    context: Context

    def plan(self, given: Recipe | str) -> tuple[Recipe | str, list[str]]:
        """Give the variant as the format can hold it, and a note on each change. Raises `UsageError`."""
        variant, notes = self._settled(given)
        draft = self.model if is_uncompressed(variant) else draft_of(self.model, variant, self.context)
        reason, globs = self._obstacle(draft)
        if reason:
            advice = self._amendment(given, draft, globs) or self._replacement(given, draft)
            raise FormatError(f"{self.plugin.name} cannot hold this model: {reason}; {advice}")
        if not is_uncompressed(given):
            self._check_gain(self._with_defaults(given), draft)
        return variant, notes

    @functools.cached_property
    def format(self) -> ExportFormat:
        if self._described is None:
            raise UsageError(f"{self.plugin.name} does not describe itself; it needs qplug_describe_format")
        return self._described

    def variants(self) -> list[str]:
        """List the variants worth searching, with the options that the format needs."""
        texts = (_unless_included(each, self.format.float_layers) for each in self.format.variants)
        return [settle_variant(self.plugin, text, self.model, self.companions) for text in texts]

    def layer_bytes(self, variant: Recipe | str) -> dict[str, int]:
        """Give the exported bytes of each layer that a settled variant compresses and the format holds."""
        draft = draft_of(self.model, variant, self.context)
        reason, globs = self._obstacle(draft)
        if reason and not globs:
            raise FormatError(f"{self.plugin.name} cannot hold this model: {reason}")
        misfits = names_of(find_layers(draft)).matching("+".join(globs))
        outlines = outlines_of(draft, self._described).items()
        return {name: self.format.layer_bytes(codes) for name, codes in outlines if name not in misfits}

    @functools.cached_property
    def float_layer_bytes(self) -> dict[str, int]:
        """Give the exported bytes of each layer and table that the format could compress, as floats."""
        count = self.format.layer_bytes
        ranks = (2, 4) if "convolution" in self.format.also_holds else (2,)
        with opened(self.model, tables=True):
            sites = find_layers(self.model).items()
            weights = {name: site.module._parameters.get("weight") for name, site in sites}
            return {
                name: count(each) for name, each in weights.items() if each is not None and each.ndim in ranks
            }

    def export_bytes(self, layer_bytes: Mapping[str, int]) -> int:
        """Give the most bytes of the whole export, if the named layers take those and the rest are float."""
        changes = (size - self.float_layer_bytes[name] for name, size in layer_bytes.items())
        return self._float_bytes + sum(changes)

    @functools.cached_property
    def _described(self) -> ExportFormat | None:
        return describe_format(self.plugin, self.model, self.companions)

    @functools.cached_property
    def _float_bytes(self) -> int:
        with true_ties(self.model):
            return self.format.float_bytes() + MAX_CARD_BYTES

    def _with_defaults(self, given: Recipe | str) -> Recipe | str:
        """A recipe spells its variants out, so it takes no options but the layers that stay float."""
        if (format := self._described) is None or is_uncompressed(given):
            return given
        if isinstance(given, str):
            return _defaulted(given, format)
        lines = dict(given.layers)
        for glob, text in given.layers.items():
            # A line that names such a layer asks for it.
            unnamed = [each for each in format.float_layers if not fnmatchcase(glob, each)]
            lines[glob] = text if text == BASELINE else _unless_included(text, unnamed)
        return Recipe(lines)

    def _settled(self, given: Recipe | str) -> tuple[Recipe | str, list[str]]:
        settle = functools.cache(lambda text: settle_variant(self.plugin, text, self.model, self.companions))
        filled = self._with_defaults(given)
        if isinstance(filled, str):
            return settle(filled), self._notes([(str(given), settle(filled))])
        lines = {glob: text if text == BASELINE else settle(text) for glob, text in filled.layers.items()}
        if isinstance(given, Recipe):
            return Recipe(lines), self._notes(zip(given.layers.values(), lines.values(), strict=True))
        changes = ((given, text if glob == "*" else f"{text} for {glob}") for glob, text in lines.items())
        return Recipe(lines), self._notes(changes)

    def _notes(self, changes: Iterable[tuple[str, str]]) -> list[str]:
        distinct = dict.fromkeys(changes)
        return [f"{self.plugin.name} needs {new} in place of {old}" for old, new in distinct if new != old]

    def _check_gain(self, wanted: Recipe | str, draft: nn.Module) -> None:
        """Refuse an export that would look compressed and hardly be."""
        asked = asked_for(self.model, wanted, self.context)
        held = {name for name, _, _ in compressed_layers(draft)}
        left = {name: size for name, size in asked.items() if name not in held}
        if sum(left.values()) > MAX_FLOAT_SHARE * sum(asked.values()):
            raise FormatError(
                f"{self.plugin.name} would keep {percent(sum(left.values()) / sum(asked.values()))} of the "
                f"bytes to compress as floats, such as {max(left, key=left.__getitem__)!r}; choose another "
                "backend, or name the layers that you want with include="
            )

    def _obstacle(self, draft: nn.Module) -> tuple[str | None, Collection[str]]:
        """Give the first reason why the format cannot hold a draft, and globs for the layers in the way."""
        if not self.plugin.implements("qplug_check_format"):
            return None, ()
        try:
            with true_ties(draft):
                outlines = outlines_of(draft, self._described)
                misfits = self.plugin.hook.qplug_check_format(model=draft, layers=outlines)
        except FormatError as error:
            return str(error), ()
        misfits = misfits or {}
        return next(iter(misfits.values()), None), misfits

    def _amendment(self, given: Recipe | str, draft: nn.Module, globs: Collection[str]) -> str | None:
        """Find a change to the layers in the way alone, and try it on a draft before advising it."""
        if not globs:
            return None
        for amended, advice in _amendments(given, globs, may_stay_float=_are_few(draft, globs)):
            trial = draft_of(self.model, self._settled(amended)[0], self.context)
            if any(compressed_layers(trial)) and self._obstacle(trial)[0] is None:
                return advice
        return None

    def _replacement(self, given: Recipe | str, draft: nn.Module) -> str:
        backend = parse_variant(given.variants[0] if isinstance(given, Recipe) else given).backend
        try:
            advice = f"quantize as {settle_variant(self.plugin, backend, draft, self.companions)}"
        except UsageError as error:
            advice = str(error)
        return f"give --backend in place of --recipe, and {advice}" if isinstance(given, Recipe) else advice


def is_uncompressed(variant: Recipe | str) -> bool:
    return isinstance(variant, str) and parse_variant(variant).backend == UNCOMPRESSED


def _defaulted(given: str, format: ExportFormat) -> Recipe | str:
    backend = parse_variant(given).backend
    text = _unless_included(_filled(given, format.defaults.get(backend, {})), format.float_layers)
    passed = {name: value for name, value in parse_variant(text).options.items() if name in _PASSED_ON}
    lines = {glob: _filled(other, passed) for glob, other in format.exceptions.get(backend, {}).items()}
    return Recipe({"*": text, **lines}) if lines else text


def _filled(text: str, options: Mapping[str, str]) -> str:
    typed = parse_variant(text).options
    return ":".join([text, *(f"{name}={value}" for name, value in options.items() if name not in typed)])


def _unless_included(text: str, globs: Collection[str]) -> str:
    return _with_exclusions(text, globs) if globs and "include" not in parse_variant(text).options else text


def _with_exclusions(text: str, globs: Collection[str]) -> str:
    variant = parse_variant(text)
    earlier = variant.options["exclude"].split("+") if "exclude" in variant.options else []
    options = {**variant.options, "exclude": "+".join(dict.fromkeys([*earlier, *globs]))}
    return ":".join([variant.backend, *map("=".join, options.items())])


def _are_few(draft: nn.Module, globs: Collection[str]) -> bool:
    sizes = {name: math.prod(label.shape) for name, _, label in compressed_layers(draft)}
    misfits = names_of(find_layers(draft)).matching("+".join(globs))
    return sum(sizes.get(name, 0) for name in misfits) <= MAX_MISFIT_SHARE * sum(sizes.values())


def _amendments(
    given: Recipe | str, globs: Collection[str], may_stay_float: bool
) -> Iterator[tuple[Recipe | str, str]]:
    """Yield each amended variant with the words that lead a user to it."""
    if isinstance(given, Recipe):
        kept = {glob: text for glob, text in given.layers.items() if glob not in globs}
        # A recipe's later lines are the exceptions, which are mostly the more exact.
        for text in (*reversed(given.variants), *[BASELINE] * may_stay_float):
            lines = " and ".join(f'"{glob}" = "{text}"' for glob in globs)
            moved = ", in place of any line for the same layers" * (len(kept) < len(given.layers))
            yield Recipe(kept | dict.fromkeys(globs, text)), f"end the recipe with {lines}{moved}"
    elif may_stay_float:
        amended = _with_exclusions(given, globs)
        yield amended, f"quantize as {amended}"
