"""Decides which whole models to try, and which of them wins. It measures nothing itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from qplug.measure.metrics import Clock, label, show
from qplug.results import BASELINE, LayerError, Result
from qplug.tune.globs import short_recipe
from qplug.tune.goal import Limit
from qplug.tune.solver import Option, blocks_of, merge_by_block, solve
from qplug.variants.globs import LayerNames
from qplug.variants.recipe import Recipe

# The first mix is planned at this share of the limit, since the solver favours effects estimated too low.
FIRST_LOAD = 0.8
MAX_ROUNDS = 6
# A miss by more than this factor says that the estimate broke down, and not by how much.
MAX_CUT = 16
WORST_LAYERS = 10


@dataclass(frozen=True)
class Survey:
    """One variant: its row when used throughout, and its effect and saving on each layer that it takes.

    `unreached` are the further layers that it would take, but on which the data cannot judge it.
    """

    result: Result
    effects: Mapping[str, float]
    savings: Mapping[str, float]
    unreached: Collection[str] = ()

    @property
    def options(self) -> list[Option]:
        variant = self.result.variant
        return [
            Option(name, variant, (name,), self.effects[name], self.savings[name]) for name in self.effects
        ]


@dataclass(frozen=True)
class Attempt:
    """A whole model that was measured on held-out inputs."""

    name: str
    recipe: Recipe
    result: Result
    within_limit: bool


@dataclass(frozen=True)
class Outcome:
    """The winner of a search, the surveys that explain it, and a sentence for each model that was tried.

    `assigned` is the variant that the recipe gives to each layer.
    """

    recipe: Recipe
    assigned: Mapping[str, str]
    model: nn.Module
    surveys: Sequence[Survey]
    attempts: Sequence[str]


def describe(attempt: Attempt, limit: Limit, clock: Clock | None) -> str:
    metrics = attempt.result.metrics
    names = (clock.speedup if clock else "weight_bytes", limit.metric)
    figures = [f"{label(name)} {show(metrics[name]) if name in metrics else 'absent'}" for name in names]
    if attempt.within_limit:
        verdict = "within the limit"
    else:
        verdict = "too near the limit" if holds(limit, attempt.result) else "misses the limit"
    return f"{attempt.name}: {', '.join(figures)}: {verdict}"


def holds(limit: Limit, result: Result) -> bool:
    measured = result.metrics.get(limit.metric)
    return measured is not None and limit.load(measured.value) <= 1


def uniform_attempt(
    survey: Survey, layers: LayerNames, limit: Limit, measure: Callable[[Recipe], Result]
) -> Attempt:
    """One variant on all that the data reaches. It was not fitted to the limit, so it needs no margin."""
    variant = survey.result.variant
    if not survey.unreached:
        return Attempt(variant, Recipe({"*": variant}), survey.result, holds(limit, survey.result))
    chosen = dict.fromkeys(survey.effects, variant)
    recipe = short_recipe(layers, chosen, {variant: {*chosen, *survey.unreached}})
    result = measure(recipe)
    return Attempt(f"{variant} where the data reaches", recipe, result, holds(limit, result))


def in_proportion(surveys: Sequence[Survey], limit: Limit) -> list[Survey]:
    """Turn the surveys' effects on the model's outputs into effects on the limit's metric.

    How many answers a given error overturns depends on the model, so the uniform variants' rows tell. Each
    is weighed by its error, because a variant that changes few answers says little.
    """
    totals = [(survey.result.metrics.get(limit.metric), sum(survey.effects.values())) for survey in surveys]
    known = [(metric.value, total) for metric, total in totals if metric and math.isfinite(total)]
    lost = sum(limit.additive(value) for value, _ in known)
    rate = lost / (sum(total for _, total in known) or 1) or 1
    return [
        replace(survey, effects={name: rate * effect for name, effect in survey.effects.items()})
        for survey in surveys
    ]


def milliseconds_gained(result: Result, clock: Clock) -> float:
    """Over the baseline."""
    return result.metrics[clock.time].value * (result.metrics[clock.speedup].value - 1)


def block_options(
    surveys: Sequence[Survey], layers: Sequence[str], values_written: Mapping[str, int], clock: Clock
) -> list[Option]:
    """Options for whole blocks, which can be fused where a block of mixed layers cannot.

    Timing layers alone misses what fusion saves. That is the gap between the uniform model's saving and the
    sum of its layers', and it is shared out by the activations that each layer writes.
    """
    options = []
    for survey in surveys:
        whole = milliseconds_gained(survey.result, clock)
        written = sum(values_written[name] for name in survey.savings)
        credit = (whole - sum(survey.savings.values())) / max(written, 1)
        options += [
            replace(option, saving=option.saving + credit * values_written[option.unit])
            for option in survey.options
        ]
    return merge_by_block(options, blocks_of(layers))


def variants_of(taken: Iterable[Option]) -> dict[str, str]:
    """The variant of each layer that these options compress."""
    return {
        layer: option.variant for option in taken if option.variant != BASELINE for layer in option.layers
    }


def tighten(
    name: str,
    options: Sequence[Option],
    spell: Callable[[Mapping[str, str]], Recipe],
    limit: Limit,
    measure: Callable[[Recipe], Result],
) -> Iterator[Attempt]:
    """Mixes under ever smaller budgets, until one keeps to the limit or none is left.

    `spell` gives the recipe for a choice of variants by layer.
    """
    budget = FIRST_LOAD * limit.additive(limit.value)
    for index in range(MAX_ROUNDS):
        taken = solve(options, budget)
        if not taken:
            return
        recipe = spell(variants_of(taken))
        result = measure(recipe)
        load = limit.cautious_load(result.metrics)
        yield Attempt(f"{name} {index + 1}", recipe, result, load <= 1)
        if load <= 1:
            return
        # Part of the error may be rounding, which no budget shrinks, so each round cuts deeper.
        budget = sum(option.effect for option in taken) / min(load, MAX_CUT) * 0.9**2**index


def rank(attempts: Sequence[Attempt], baseline: Result, clock: Clock | None) -> list[Attempt]:
    """Those that keep to the limit and beat the baseline, best first: by `clock`, or else by size."""

    def gain(attempt: Attempt) -> float:
        metrics = attempt.result.metrics
        if clock is None:
            return baseline.metrics["weight_bytes"].value / metrics["weight_bytes"].value
        speedup = metrics.get(clock.speedup)
        return speedup.value if speedup and (speedup.low is None or speedup.low > 1) else 0

    return sorted((each for each in attempts if each.within_limit and gain(each) > 1), key=gain, reverse=True)


def worst_layers(surveys: Sequence[Survey], chosen: Mapping[str, str]) -> Iterator[LayerError]:
    """Each variant's most harmful layers. Where some break the output altogether, they share all blame."""
    for survey in surveys:
        effects = {
            name: 1.0 for name, effect in survey.effects.items() if math.isinf(effect)
        } or survey.effects
        total = sum(effects.values())
        for name in sorted(effects, key=effects.__getitem__, reverse=True)[:WORST_LAYERS]:
            if effects[name] > 0:
                yield LayerError(
                    name, survey.result.variant, effects[name] / total, chosen.get(name, BASELINE)
                )
