"""The search within a quality limit, which first builds and times each variant on the whole model."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from torch import nn

from qplug.compress.walk import find_layers, names_of
from qplug.results import BASELINE, Result
from qplug.tune import strategy
from qplug.tune.evaluator import Evaluator
from qplug.tune.globs import short_recipe
from qplug.tune.goal import Limit
from qplug.tune.job import Milestone
from qplug.tune.strategy import Attempt, Outcome, Survey
from qplug.variants.globs import LayerNames
from qplug.variants.recipe import Recipe
from qplug.workers.events import Send, Turn


def search_by_surveys(
    evaluator: Evaluator, variants: Sequence[str], baseline: nn.Module, limit: Limit, send: Send
) -> Outcome | None:
    """Send each variant's row and the winner's. There is no outcome if no variant ran."""
    surveys = []
    for variant in variants:
        surveys.append(evaluator.survey(variant))
        send(surveys[-1].result)
    send(Turn())
    if not any(survey.result.status == "ok" for survey in surveys):
        return None
    surveys = [survey for survey in surveys if survey.effects]
    if not evaluator.estimates_limit:
        surveys = strategy.in_proportion(surveys, limit)

    with evaluator.layers_shown():
        layers = names_of(find_layers(baseline))
    attempts, sentences = [], []
    for attempt in _attempts(evaluator, surveys, layers, limit):
        attempts.append(attempt)
        sentences.append(strategy.describe(attempt, limit, evaluator.clock))
        send(Milestone(sentences[-1]))
    recipe, model = Recipe({"*": BASELINE}), baseline
    if confirmed := evaluator.confirm(attempts, limit):
        recipe, model, result = confirmed
        send(result)
    return Outcome(recipe, recipe.assign(layers), model, surveys, sentences)


def _attempts(
    evaluator: Evaluator, surveys: Sequence[Survey], layers: LayerNames, limit: Limit
) -> Iterator[Attempt]:
    uniform = [strategy.uniform_attempt(survey, layers, limit, evaluator.check) for survey in surveys]
    yield from uniform

    def measure(recipe: Recipe) -> Result:
        known = (attempt.result for attempt in uniform if attempt.recipe == recipe)
        return next(known, None) or evaluator.check(recipe)

    # Layers that the data never reaches have no options, and the recipes' globs must spare them.
    unreached = {name for survey in surveys for name in survey.unreached}
    accepted = {survey.result.variant: unreached | survey.effects.keys() for survey in surveys}
    spell = functools.partial(short_recipe, layers, accepted=accepted)
    options = [option for survey in surveys for option in survey.options]
    yield from strategy.tighten("mix by layer", options, spell, limit, measure)
    if evaluator.clock:
        options = strategy.block_options(
            surveys, layers.layers, evaluator.layer_calls.values_written, evaluator.clock
        )
        yield from strategy.tighten("mix by block", options, spell, limit, measure)
