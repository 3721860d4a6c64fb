"""Fits a variant to an export format before any work is done, or refuses it with one that fits."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from qplug.checkpoint.exporting import settle_variant
from qplug.checkpoint.ties import true_ties
from qplug.compress.walk import find_layers, names_of
from qplug.errors import FormatError, UsageError
from qplug.layers.label import compressed_layers
from qplug.records import Context
from qplug.registry import Plugin
from qplug.results import BASELINE
from qplug.run.draft import draft_of, outlines_of
from qplug.variants.recipe import Recipe
from qplug.variants.syntax import parse_variant

# If more of the weights are in the way, the format is asked for another backend.
MAX_MISFIT_SHARE = 0.5


@dataclass(frozen=True)
class ExportPlanner:
    plugin: Plugin
    model: nn.Module
    companions: Mapping[str, Any]
    context: Context

    def plan(self, given: Recipe | str) -> tuple[Recipe | str, list[str]]:
        """Give the variant as the format can hold it, and a note on each change. Raises `UsageError`."""
        variant, notes = self._settled(given)
        if self.plugin.implements("qplug_check_format"):
            draft = draft_of(self.model, variant, self.context)
            reason, globs = self._obstacle(draft)
            if reason:
                advice = self._amendment(given, draft, globs) or self._replacement(given, draft)
                raise FormatError(f"{self.plugin.name} cannot hold this model: {reason}; {advice}")
        return variant, notes

    def _settled(self, given: Recipe | str) -> tuple[Recipe | str, list[str]]:
        texts = given.variants if isinstance(given, Recipe) else [given]
        settled = {text: settle_variant(self.plugin, text, self.model, self.companions) for text in texts}
        notes = [
            f"{self.plugin.name} needs {new} in place of {old}" for old, new in settled.items() if new != old
        ]
        if isinstance(given, Recipe):
            return Recipe({glob: settled.get(text, text) for glob, text in given.layers.items()}), notes
        return settled[given], notes

    def _obstacle(self, draft: nn.Module) -> tuple[str | None, Collection[str]]:
        """Give the first reason why the format cannot hold a draft, and globs for the layers in the way."""
        try:
            with true_ties(draft):
                misfits = self.plugin.hook.qplug_check_format(model=draft, layers=outlines_of(draft))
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
        variant = parse_variant(given)
        earlier = variant.options["exclude"].split("+") if "exclude" in variant.options else []
        options = {**variant.options, "exclude": "+".join(dict.fromkeys([*earlier, *globs]))}
        amended = ":".join([variant.backend, *map("=".join, options.items())])
        yield amended, f"quantize as {amended}"
