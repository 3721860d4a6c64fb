"""Picks the mix that saves most within an error, or errs least for a saving: multiple-choice knapsacks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

# Estimates are far rougher than this gap, and closing it can take the solver minutes.
_OPTIONS = {"mip_rel_gap": 1e-3, "time_limit": 20.0}
# An effect counts as at most this many times a typical one. The solver fails on a wider range.
_MAX_EFFECT = 1e9


@dataclass(frozen=True)
class Option:
    """Giving `variant` to `layers`, which are all or part of one `unit`. A unit takes at most one option."""

    unit: str
    variant: str
    layers: tuple[str, ...]
    effect: float
    saving: float


def solve(options: Sequence[Option], budget: float) -> list[Option]:
    """The options to take. A unit that gets none is left alone, which costs and saves nothing."""
    useful = [option for option in options if option.saving > 0 and option.effect <= budget]
    if not useful or budget <= 0:
        return []
    largest = max(option.saving for option in useful)
    costs = [-option.saving / largest for option in useful]
    return _pack(useful, costs, [option.effect / budget for option in useful], at_least=0)


def solve_for_room(options: Sequence[Option], room: float) -> list[Option]:
    """One option for each unit: those with the least effect that give up at most `room` of the savings.

    A unit that may be left alone needs an option for that.
    """
    fronts: dict[str, list[Option]] = defaultdict(list)
    for option in sorted(options, key=lambda option: (-option.saving, option.effect)):
        front = fronts[option.unit]
        if not front or (option.effect < front[-1].effect and front[0].saving - option.saving <= room):
            front.append(option)
    useful = [option for front in fronts.values() for option in front]
    if len(useful) == len(fronts):
        return useful
    # The optimum is at least each unit's least effect, but that of a layer left alone is zero.
    floors = ([each.effect for each in front if 0 < each.effect < math.inf] for front in fronts.values())
    typical = sum(floor[-1] for floor in floors if floor) / len(fronts) or 1
    costs = [min(option.effect / typical, _MAX_EFFECT) for option in useful]
    loads = [(fronts[option.unit][0].saving - option.saving) / room for option in useful]
    return _pack(useful, costs, loads, at_least=1)


def _pack(
    options: Sequence[Option], costs: Sequence[float], loads: Sequence[float], at_least: int
) -> list[Option]:
    """The cheapest options whose loads add up to at most 1. Each unit takes from `at_least` to one.

    The solver's tolerances are absolute, so callers bring bytes, milliseconds and errors near 1.
    """
    units = {unit: row for row, unit in enumerate(dict.fromkeys(option.unit for option in options))}
    places = ([units[option.unit] for option in options], range(len(options)))
    solution = milp(
        costs,
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(csr_array(([1] * len(options), places)), lb=at_least, ub=1),
            LinearConstraint([loads], ub=1),
        ],
        options=dict(_OPTIONS),
    )
    return [option for option, taken in zip(options, solution.x, strict=True) if taken > 0.5]


def merge_by_block(options: Iterable[Option], blocks: Mapping[str, str]) -> list[Option]:
    """Options for single layers, joined so that a block takes one variant throughout."""
    groups: dict[tuple[str, str], list[Option]] = defaultdict(list)
    for option in options:
        groups[blocks[option.unit], option.variant].append(option)
    return [
        Option(
            block,
            variant,
            tuple(option.unit for option in group),
            sum(option.effect for option in group),
            sum(option.saving for option in group),
        )
        for (block, variant), group in groups.items()
    ]


def blocks_of(layers: Sequence[str]) -> dict[str, str]:
    """Each layer's block: its innermost numbered ancestor that holds several layers, or else itself."""

    def ancestors(layer: str) -> list[str]:
        parts = layer.split(".")
        return [".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1) if parts[end - 1].isdigit()]

    sizes = Counter(ancestor for layer in layers for ancestor in ancestors(layer))
    return {layer: next((each for each in ancestors(layer) if sizes[each] > 1), layer) for layer in layers}
