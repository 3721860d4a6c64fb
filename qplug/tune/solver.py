"""Picks the mix that saves most within a budget of error: a multiple-choice knapsack."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

# Estimates are far rougher than this gap, and closing it can take the solver minutes.
_OPTIONS = {"mip_rel_gap": 1e-3, "time_limit": 20.0}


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
    units = {unit: row for row, unit in enumerate(dict.fromkeys(option.unit for option in useful))}
    places = ([units[option.unit] for option in useful], range(len(useful)))
    # The solver's tolerances are absolute, so bytes, milliseconds and errors are all brought near 1.
    largest = max(option.saving for option in useful)
    solution = milp(
        [-option.saving / largest for option in useful],
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(csr_array(([1] * len(useful), places)), ub=1),
            LinearConstraint([[option.effect / budget for option in useful]], ub=1),
        ],
        options=dict(_OPTIONS),
    )
    return [option for option, taken in zip(useful, solution.x, strict=True) if taken > 0.5]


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
