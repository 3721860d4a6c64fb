"""The search for a size or for an export, which chooses by estimates and so builds few whole models."""

from __future__ import annotations

import functools
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from qplug.errors import QplugError, UsageError
from qplug.measure.metrics import label, number, show
from qplug.records import Calibration, Metric, Workload
from qplug.results import BASELINE, Result
from qplug.run.piecewise import prepare_to_write
from qplug.run.row import Row
from qplug.tune import strategy
from qplug.tune.delivery import folder_bytes
from qplug.tune.estimates import Effects, sampled_estimates, unreached_units, with_guesses
from qplug.tune.evaluator import Evaluator
from qplug.tune.goal import Limit, LimitMetric, SizeLimit
from qplug.tune.job import TUNED, Milestone
from qplug.tune.journal import Journal
from qplug.tune.menu import Menu
from qplug.tune.solver import Option, solve, solve_for_room
from qplug.tune.strategy import Attempt, Outcome, Survey
from qplug.tune.targets import Target
from qplug.variants.recipe import Recipe
from qplug.workers.events import Send, Stage, Turn

# The solver may overstep its room by about this share.
_TOLERANCE = 1e-6


class EstimatedSearch:
    """Its methods leave the winner written in `folder`, and send that model's row."""

    def __init__(
        self,
        menu: Menu,
        target: Target,
        workload: Workload,
        calibration: Calibration,
        evaluator: Evaluator,
        journal: Journal,
        folder: Path,
        send: Send,
    ) -> None:
        self._menu, self._target, self._workload, self._calibration = menu, target, workload, calibration
        self._evaluator, self._journal, self._folder, self._send = evaluator, journal, folder, send
        self._attempts: list[str] = []

    def within_size(self, limit: SizeLimit) -> Outcome:
        """Find the mix with the least loss."""
        menu, metric = self._menu, self._evaluator.effect_metric
        effects = self._estimate(metric)
        unreached = [name for unit in unreached_units(menu, _layers_in(effects)) for name in unit]
        options = menu.options(with_guesses(menu, effects, unreached))
        chosen, recipe, model, warnings = self._write_within(limit, options, metric)
        if guesses := [name for name in unreached if name in chosen]:
            warnings.append(
                f"the calibration data never reaches {len(guesses)} of its layers, such as {guesses[0]!r}, "
                "so their widths are a cautious guess"
            )
        if chosen:
            self._send_row(self._evaluator.finish(recipe)[0], warnings)
        return Outcome(recipe, chosen, model, [_survey_of(chosen, effects)], self._attempts)

    def within_quality(self, limit: Limit) -> Outcome:
        """Find the smallest mix that keeps to the limit."""
        menu, effects = self._menu, self._estimate(self._evaluator.effect_metric)
        checked = self._evaluator.reached_in_checking(menu.model, _layers_in(effects))
        unreached = {unit[0] for unit in unreached_units(menu, set(checked))}
        options = [each for each in menu.options(effects) if each.unit not in unreached]
        attempts = []
        for attempt in self._mixes(options, limit):
            self._tell(strategy.describe(attempt, limit, None))
            attempts.append(attempt)
        recipe, model = Recipe({"*": BASELINE}), self._workload.model
        if confirmed := self._evaluator.confirm(attempts, limit):
            recipe, model, result = confirmed
            self._send_row(result, self._write(*self._evaluator.build(recipe)))
        else:
            self._write(model, None)
        assigned = recipe.assign(menu.names)
        return Outcome(recipe, assigned, model, [_survey_of(assigned, effects)], self._attempts)

    def _estimate(self, metric: LimitMetric) -> Effects:
        menu, progress = self._menu, self._evaluator.progress
        offered = dict.fromkeys(variant for own in menu.choices.values() for variant in own)
        effects = self._journal.step(
            f"estimates {','.join(offered)}",
            lambda: sampled_estimates(
                menu, self._workload, self._calibration, metric, progress, self._evaluator.large
            ),
        )
        for variant in offered:
            layers = {
                name for name, own in menu.choices.items() if variant in own and own[variant].rounding is None
            }
            if layers:
                work = functools.partial(self._evaluator.built_effects, variant, layers, metric)
                effects = effects | {
                    variant: effects.get(variant, {}) | self._journal.step(f"effects {variant}", work)
                }
        return effects

    def _write_within(
        self, limit: SizeLimit, options: Sequence[Option], metric: LimitMetric
    ) -> tuple[dict[str, str], Recipe, nn.Module, list[str]]:
        """Give the choice by layer, its recipe, its model and the writer's warnings.

        A second mix is built only if the first is larger than it was counted, as a stranger's layers may be.
        """
        ceiling = limit.value
        for index in range(strategy.MAX_ROUNDS):
            taken, counted = self._fit(options, ceiling)
            chosen = strategy.variants_of(taken)
            recipe = self._menu.recipe(chosen)
            self._target.check(recipe)
            model, source = self._evaluator.build(recipe) if chosen else (self._workload.model, None)
            warnings = self._write(model, source)
            size = Metric(limit.metric, _size_of(model, self._folder, limit))
            loss = _in_units(metric, sum(each.effect for each in taken))
            figures = f"{label(size.name)} {show(size)}, estimated {label(metric)} {number(loss)}"
            verdict = "within" if size.value <= limit.value else "misses"
            self._tell(f"mix {index + 1}: {figures}: {verdict} the limit")
            if size.value <= limit.value:
                return chosen, recipe, model, warnings
            if counted > ceiling:
                raise UsageError(limit.refusal(size.value))
            ceiling = counted - (size.value - limit.value)
        raise QplugError("every mix came out larger than it was counted; name other --backends")

    def _fit(self, options: Sequence[Option], ceiling: float) -> tuple[list[Option], float]:
        """Give the best mix under the ceiling and its size, or else the smallest mix and its size."""
        self._send(Stage("choosing the mix"))
        smallest = solve_for_room(options, 0)
        least = self._menu.size(strategy.variants_of(smallest))
        weights = sum(self._menu.weights(name) for each in smallest for name in each.layers)
        bytes_each = weights / 8 if self._menu.by_bits else 1
        room = (ceiling - least) * bytes_each
        # What describes the layers in a file is not the same for every mix.
        for index in range(strategy.MAX_ROUNDS):
            if room <= 0:
                break
            taken = solve_for_room(options, room)
            if (size := self._menu.size(strategy.variants_of(taken))) <= ceiling:
                return taken, size
            used = sum(each.saving for each in smallest) - sum(each.saving for each in taken)
            room = used * (1 - _TOLERANCE) - (size - ceiling) * bytes_each * 2**index
        return smallest, least

    def _mixes(self, options: Sequence[Option], limit: Limit) -> Iterator[Attempt]:
        """The first mix shows how far the estimates are off, either way, and the others allow for that."""

        def measure(recipe: Recipe) -> Result:
            self._target.check(recipe)
            return self._evaluator.check(recipe)

        taken = solve(options, strategy.FIRST_LOAD * limit.additive(limit.value))
        if not taken:
            return
        recipe = self._menu.recipe(strategy.variants_of(taken))
        result = measure(recipe)
        measured = result.metrics.get(limit.metric)
        yield Attempt("first mix", recipe, result, limit.cautious_load(result.metrics) <= 1)
        estimated = sum(each.effect for each in taken) or 1
        rate = limit.additive(measured.value) / estimated if measured else math.inf
        rate = min(max(rate, 1 / strategy.MAX_CUT), strategy.MAX_CUT)
        rescaled = [replace(each, effect=rate * each.effect) for each in options]
        yield from strategy.tighten("mix", rescaled, self._menu.recipe, limit, measure)

    def _write(self, model: nn.Module, calibration_source: str | None) -> list[str]:
        self._send(Turn())
        self._send(Stage("saving"))
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._evaluator.large:
            prepare_to_write(model)
        return self._target.write(model, self._folder, calibration_source)

    def _send_row(self, result: Result, warnings: Sequence[str]) -> None:
        metrics = {**result.metrics, "disk_bytes": Metric("disk_bytes", folder_bytes(self._folder), "B")}
        self._send(replace(result, metrics=metrics, warnings=(*result.warnings, *warnings)))

    def _tell(self, attempt: str) -> None:
        self._attempts.append(attempt)
        self._send(Milestone(attempt))


def _layers_in(effects: Effects) -> set[str]:
    return {name for own in effects.values() for name in own}


def _size_of(model: nn.Module, folder: Path, limit: SizeLimit) -> float:
    if not limit.is_on_bits:
        return folder_bytes(folder)
    row = Row(TUNED)
    row.add_bits_per_weight(model)
    return row.metrics[limit.metric].value


def _in_units(metric: LimitMetric, effect: float) -> float:
    return effect if metric == "kl" else math.sqrt(effect)


def _survey_of(chosen: Mapping[str, str], effects: Effects) -> Survey:
    own = {
        name: effects[variant][name] for name, variant in chosen.items() if name in effects.get(variant, ())
    }
    return Survey(Result(TUNED, "ok"), own, {})
