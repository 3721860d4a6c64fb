"""Writes a choice for each layer as a recipe of few lines."""

from __future__ import annotations

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from qplug.results import BASELINE
from qplug.variants.globs import LayerNames
from qplug.variants.recipe import Recipe

_LAST_DIGIT = re.compile(r"(.*)(\d)(\D*)", re.DOTALL | re.ASCII)


def short_recipe(
    names: LayerNames, chosen: Mapping[str, str], accepted: Mapping[str, Collection[str]]
) -> Recipe:
    """A recipe under which exactly the layers in `chosen` are compressed, each with its variant there.

    `accepted` has the layers that each variant compresses. It skips the others by itself, so a glob that
    takes them in needs no exception for them.
    """
    layers = names.layers
    variants = [*dict.fromkeys(chosen.values()), BASELINE]
    # For each variant, the layers that come out right if a line gives it to them.
    suited = {
        variant: {
            layer
            for layer in layers
            if chosen.get(layer) == (variant if layer in accepted.get(variant, ()) else None)
        }
        for variant in variants
    }
    patterns = dict.fromkeys(["*", *(pattern for layer in layers for pattern in _patterns(layer))])
    matches = {pattern: names.matching(pattern) for pattern in patterns}

    lines: dict[str, str] = {}
    right = suited[BASELINE]
    while matches:
        # The line that mends most more layers than it spoils. Of equals, the first is the broadest.
        gain, pattern, variant = max(
            (
                (len(matched & suited[variant]) - len(matched & right), pattern, variant)
                for pattern, matched in matches.items()
                for variant in variants
            ),
            key=lambda line: line[0],
        )
        if gain < 2:
            break
        lines[pattern] = variant
        matched = matches.pop(pattern)
        right = (right - matched) | (matched & suited[variant])
    lines |= _exact_lines({layer: chosen.get(layer, BASELINE) for layer in layers if layer not in right})
    idle = Recipe(lines).overridden(names)
    return Recipe({pattern: lines[pattern] for pattern in lines if pattern not in idle} or {"*": BASELINE})


def _patterns(layer: str) -> Iterator[str]:
    """Globs that name a part of the model, a kind of layer, or a kind of layer within a part."""
    parts = [glob.escape(part) for part in layer.split(".")]
    for cut in range(1, len(parts)):
        yield ".".join([*parts[:cut], "*"])
        yield ".".join(["*", *parts[-cut:]])
    for cut in range(1, len(parts) - 1):
        yield ".".join([*parts[:cut], "*", parts[-1]])


def _exact_lines(wanted: Mapping[str, str]) -> dict[str, str]:
    """Lines that match these layers and no others. Names that differ in their last digit share one."""
    digits: dict[tuple[str, str, str], str] = defaultdict(str)
    for layer, variant in wanted.items():
        numbered = _LAST_DIGIT.fullmatch(layer)
        head, digit, tail = numbered.groups() if numbered else (layer, "", "")
        digits[head, tail, variant] += digit
    return {
        glob.escape(head) + (f"[{choice}]" if len(choice) > 1 else choice) + glob.escape(tail): variant
        for (head, tail, variant), choice in digits.items()
    }
