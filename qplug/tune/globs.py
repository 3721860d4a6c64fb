"""Writes a choice for each layer as a recipe of few lines."""

from __future__ import annotations

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from qplug.results import BASELINE
from qplug.variants.globs import LayerNames
from qplug.variants.recipe import Recipe

_LAST_DIGIT = re.compile(r"(.*)(\d)(\D*)", re.DOTALL | re.ASCII)


def short_recipe(
    names: LayerNames,
    chosen: Mapping[str, str],
    accepted: Mapping[str, Collection[str]],
    experts: Collection[str] = (),
) -> Recipe:
    """A recipe under which exactly the layers in `chosen` are compressed, each with its variant there.

    `accepted` has the layers that each variant compresses. It skips the others by itself, so a glob that
    takes them in needs no exception for them. `experts` are layers of experts that are treated like the
    rest of their stack, so no line names one alone.
    """
    globs = {layer: exact_glob(layer, layer in experts) for layer in names.layers}
    # From here on a glob stands for the layers that it spells, and any one of them speaks for all.
    layers, counts = {each: layer for layer, each in globs.items()}, Counter(globs.values())
    variants = [*dict.fromkeys(chosen.values()), BASELINE]
    # For each variant, the layers that come out right if a line gives it to them.
    suited = {
        variant: {
            each
            for each, layer in layers.items()
            if chosen.get(layer) == (variant if layer in accepted.get(variant, ()) else None)
        }
        for variant in variants
    }
    matches = {}
    for pattern in dict.fromkeys(["*", *(pattern for each in layers for pattern in _patterns(each))]):
        found = Counter(map(globs.__getitem__, names.matching(pattern)))
        if all(count == counts[each] for each, count in found.items()):
            matches[pattern] = set(found)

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
    lines |= _exact_lines(
        {each: chosen.get(layer, BASELINE) for each, layer in layers.items() if each not in right}
    )
    idle = Recipe(lines).overridden(names)
    return Recipe({pattern: lines[pattern] for pattern in lines if pattern not in idle} or {"*": BASELINE})


def exact_glob(layer: str, is_expert: bool) -> str:
    """The glob for a layer alone, or for an expert's layer and the same one of all others in its stack."""
    parts = glob.escape(layer).split(".")
    return ".".join([*parts[:-2], "*", parts[-1]] if is_expert else parts)


def _patterns(exact: str) -> Iterator[str]:
    """Globs that name a part of the model, a kind of layer, or a kind of layer within a part."""
    parts = exact.split(".")
    for cut in range(1, len(parts)):
        yield ".".join([*parts[:cut], "*"])
        yield ".".join(["*", *parts[-cut:]])
    for cut in range(1, len(parts) - 1):
        yield ".".join([*parts[:cut], "*", parts[-1]])


def _exact_lines(wanted: Mapping[str, str]) -> dict[str, str]:
    """Lines that match what these globs do and no more. Globs that differ in their last digit share one."""
    digits: dict[tuple[str, str, str], str] = defaultdict(str)
    for exact, variant in wanted.items():
        numbered = _LAST_DIGIT.fullmatch(exact)
        head, digit, tail = numbered.groups() if numbered else (exact, "", "")
        digits[head, tail, variant] += digit
    return {
        head + (f"[{choice}]" if len(choice) > 1 else choice) + tail: variant
        for (head, tail, variant), choice in digits.items()
    }
