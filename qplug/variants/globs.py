"""Globs over layer names, as `include`, `exclude` and the lines of a recipe take them."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping


class LayerNames:
    """A model's layers by every name that people know them by.

    layers: their names, or a mapping from each to all the names under which the model holds it.
    """

    def __init__(self, layers: Iterable[str] | Mapping[str, Iterable[str]]) -> None:
        held_as = layers if isinstance(layers, Mapping) else {layer: [layer] for layer in layers}
        self.layers = list(held_as)
        # PEFT moves a layer to NAME.base_layer, and qplug a table to NAME.rows, but people know it as NAME.
        self._spellings = {
            spelling: layer
            for layer, names in held_as.items()
            for name in names
            for spelling in (name, name.removesuffix(".rows").removesuffix(".base_layer"))
        }

    def matching(self, globs: str) -> set[str]:
        """The layers that any of the globs, which are joined by `+`, matches."""
        # The whole is tried too, for a name that has a plus sign in it.
        pattern = re.compile("|".join(map(fnmatch.translate, {globs, *globs.split("+")})))
        return {self._spellings[name] for name in filter(pattern.match, self._spellings)}

    def idle(self, globs: str) -> list[str]:
        """Those of the joined globs that match no layer, and so are likely misspelled."""
        return (
            [] if globs in self._spellings else [glob for glob in globs.split("+") if not self.matching(glob)]
        )
