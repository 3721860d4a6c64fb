"""The search as a job for a worker. Importing this imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from qplug.checkpoint.ownership import RECIPE, set_aside
from qplug.report.output import write_atomically
from qplug.run.jobs import ModelSpec
from qplug.tune.goal import Goal
from qplug.tune.journal import Steps
from qplug.variants.recipe import Recipe

# The row of the model that is saved, and the name of the search itself in progress bars, logs and faults.
TUNED = "tuned"
SEARCH = "search"
# The objective that a report names for a limit on size.
LEAST_LOSS = "loss"


@dataclass(frozen=True)
class Tune:
    """`given_up` are the variants that brought an earlier worker of this search down.

    variants: empty for all the widths that a checkpoint, or the goal's export, holds.
    steps: those finished so far, if the search is spread over devices. The command then keeps the journal
        and the recipe, the worker sends it new steps, and `out` gets only the model.
    survey: the one variant to survey, in a job that does no more than that.
    """

    model: ModelSpec
    variants: tuple[str, ...]
    goal: Goal
    metrics: tuple[str, ...]
    repeats: int | None
    out: str
    scratch: str
    given_up: tuple[str, ...] = ()
    steps: Steps | None = None
    survey: str | None = None


@dataclass(frozen=True)
class Milestone:
    """A line for standard error."""

    text: str


def write_recipe(out: Path, recipe: Recipe) -> None:
    set_aside(out, [RECIPE])
    write_atomically(out / RECIPE, recipe.to_toml())
