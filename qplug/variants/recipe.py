"""Reads and writes `recipe.toml`, which maps layer globs to variants. Importing this imports no torch."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qplug.errors import UsageError, one_line
from qplug.results import BASELINE
from qplug.variants.globs import LayerNames

VERSION = 1
MAX_BYTES = 1_000_000
MAX_LEVELS = 64

# tomllib's memory grows with the square of a dotted key's length.
_TOO_DEEP = re.compile(rb"(\.\s*[\w\"'-]+\s*){%d}" % MAX_LEVELS)


@dataclass(frozen=True)
class Recipe:
    """A recipe maps globs to variants. A layer's last match decides, and `baseline` leaves it alone."""

    layers: Mapping[str, str]

    @property
    def variants(self) -> list[str]:
        """List the distinct variants that compress something, in order of appearance."""
        return [variant for variant in dict.fromkeys(self.layers.values()) if variant != BASELINE]

    def assign(self, names: LayerNames) -> dict[str, str]:
        """Choose the variant for each of a model's layers. Layers that are left alone are absent."""
        chosen = {name: self.layers[glob] for name, glob in self._deciding_globs(names).items()}
        return {name: variant for name, variant in chosen.items() if variant != BASELINE}

    def overridden(self, names: LayerNames) -> list[str]:
        """List the globs that decide nothing, because later ones match all of their layers."""
        deciding = set(self._deciding_globs(names).values())
        return [glob for glob in self.layers if glob not in deciding]

    def to_toml(self) -> str:
        """Return the text of a file that `read_recipe` turns back into this recipe."""
        import tomli_w

        comment = f'# The last line that matches a layer decides. "{BASELINE}" leaves a layer as it is.\n'
        return comment + tomli_w.dumps({"version": VERSION, "layers": dict(self.layers)})

    def _deciding_globs(self, names: LayerNames) -> dict[str, str]:
        layers = names.layers
        deciding: dict[str, str] = {}
        for glob in self.layers:
            matched = names.matching(glob)
            if not matched:
                raise UsageError(f"the recipe's line {glob!r} matches no layer; {_hint(glob, layers)}")
            deciding.update(dict.fromkeys(matched, glob))
        return {name: deciding[name] for name in layers if name in deciding}


def read_recipe(path: str | os.PathLike[str]) -> Recipe:
    """Read a recipe and check its form. Its variants are checked when they are resolved."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the recipe {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise UsageError(
            f"the recipe {path} is over the limit of {MAX_BYTES:,} bytes; use globs to shorten it"
        )
    too_deep = UsageError(
        f"the recipe {path} nests over {MAX_LEVELS} levels deep; write one [layers] table of quoted globs"
    )
    if _TOO_DEEP.search(content):
        raise too_deep
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise UsageError(f"the recipe {path} is not TOML in UTF-8: {one_line(error)}") from error

    version = document.get("version", VERSION)
    if version != VERSION:
        raise UsageError(f"the recipe {path} has version {version!r}; this qplug reads version {VERSION}")
    if unknown := [key for key in document if key not in ("version", "layers")]:
        raise UsageError(f"the recipe {path} has the unknown key {unknown[0]!r}; globs go under [layers]")
    layers = document.get("layers")
    if not isinstance(layers, dict) or not layers:
        raise UsageError(f'the recipe {path} needs a [layers] table with lines such as "*" = "dense"')
    for glob, variant in layers.items():
        if not isinstance(variant, str):
            raise UsageError(
                f"the recipe {path} gives no variant for {glob!r}; "
                'quote both sides, as in "blocks.0.*" = "dense"'
            )
    return Recipe({glob: variant.strip() for glob, variant in layers.items()})


def _hint(glob: str, layers: list[str]) -> str:
    if not layers:
        return "the model has no uncompressed linear or convolution layer"
    nearest = difflib.get_close_matches(glob, layers, n=1, cutoff=0)[0]
    return f"correct or remove it (the nearest layer is {nearest!r})"
