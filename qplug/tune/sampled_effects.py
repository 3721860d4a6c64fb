"""Estimates the effects of many weight formats on all layers, by rounding a few rows of each layer.

A row's relative error differs little from the next one's, so rows are drawn by their share of the layer's
effect. The rows of all layers of one width then go through a backend together, as one tall layer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qplug.compress.walk import plain_layer
from qplug.tune.menu import Menu
from qplug.tune.sensitivity import Progress, Sensitivity

# With this many, a layer's effect is known to a few percent, and the formats err in the same direction.
ROWS = 16
_MAX_WEIGHTS = 2**22


@dataclass(frozen=True)
class _Sample:
    """Rows [R, K] of a layer, whose errors cost `factors[r] * columns[k] * e[r, k]**2` in the whole layer."""

    layer: str
    rows: Tensor
    factors: Tensor
    sensitivity: Sensitivity


@torch.no_grad()
def sample_effects(
    menu: Menu, sensitivities: Mapping[str, Sequence[Sensitivity]], uses_data: bool, progress: Progress
) -> dict[str, dict[str, float]]:
    """Give the effects by variant and layer, for the choices that only round weights.

    uses_data: whether the backends that ask for a Hessian will get one.
    """
    samples = {name: list(_draw(menu, name, uses)) for name, uses in sensitivities.items()}
    # Variants that fall back to the same format are rounded once.
    alike: dict[Hashable, dict[str, str]] = defaultdict(dict)
    for name in samples:
        for variant, choice in menu.choices[name].items():
            if choice.rounding is not None:
                alike[choice.rounding][name] = variant
    costs: dict[tuple[Hashable, str], float] = defaultdict(float)
    for done, (rounding, variants) in enumerate(alike.items()):
        progress(done, len(alike))
        name, variant = next(iter(variants.items()))
        feeds_back = uses_data and menu.choices[name][variant].wants_hessian
        for part in _parts([sample for each in variants for sample in samples[each]]):
            rows = torch.cat([sample.rows for sample in part])
            errors = (menu.round_rows(name, variant, rows) - rows).square_()
            for sample, own in zip(part, errors.split([len(each.rows) for each in part]), strict=True):
                columns = sample.sensitivity.left if feeds_back else sample.sensitivity.columns
                costs[rounding, sample.layer] += float(sample.factors @ own @ columns)
    effects: dict[str, dict[str, float]] = defaultdict(dict)
    for name in samples:
        for variant, choice in menu.choices[name].items():
            if choice.rounding is not None:
                cost = costs[choice.rounding, name]
                effects[variant][name] = math.inf if math.isnan(cost) else cost
    return dict(effects)


def _draw(menu: Menu, name: str, uses: Sequence[Sensitivity]) -> Iterator[_Sample]:
    weight = plain_layer(menu.sites[name].module).weight
    energies = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).cpu().double().square()
    # The errors of the estimates for a stack's experts average out.
    count = math.ceil(ROWS / menu.stack_sizes.get(name, 1))
    for use in uses:
        running = (use.rows * energies).cumsum(0)
        if not (total := float(running[-1])):
            continue
        # Even steps through the running total meet each row as often as its share says.
        picked = torch.searchsorted(running, (torch.arange(count).double() + 0.5) * total / count)
        rows = weight[picked.to(weight.device)].float().cpu()
        # Formats with one scale for a whole layer would lose the rows of a layer with small weights. A power
        # of two changes no rounding.
        rows /= rows.abs().amax(1, keepdim=True).log2().ceil().exp2()
        yield _Sample(name, rows, total / count / rows.square().sum(1), use)


def _parts(samples: Sequence[_Sample]) -> Iterator[Sequence[_Sample]]:
    step = max(1, _MAX_WEIGHTS // max((sample.rows.numel() for sample in samples), default=1))
    return (samples[start : start + step] for start in range(0, len(samples), step))
