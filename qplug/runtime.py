"""What a runtime says about itself, about a file and about a text. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from qplug.records import Task

TORCH = "torch"


@dataclass(frozen=True)
class Runtime:
    """Describes a program or a library that runs exported models.

    format: the export format that it runs, as `--export` names it.
    tasks: the kinds of model that it runs.
    variants: those worth trying in it when the user names none, as users type them.
    suffix: the ending of its files of weights, by which `--against` knows someone else's model as one for it.
    missing: what it lacks on this machine and the command that installs that, or `None` if it can run.
    exclusive: true if an open model claims the whole device, so that two cannot be timed in turn.
    context_share: the share of a window's tokens that it only reads, before those that it scores. Every row
        of a run then leaves them unscored.
    """

    format: str
    tasks: tuple[Task, ...]
    variants: tuple[str, ...] = ()
    suffix: str = ""
    missing: str | None = None
    exclusive: bool = False
    context_share: float = 0.0


@dataclass(frozen=True)
class WindowScore:
    """Holds the means over the tokens of one window that a runtime scored.

    loss: the negative logarithm of the probability that it gave the right token.
    kl: KL(original || runtime), in nats.
    agreement: the share of tokens at which its likeliest one is the original's.
    """

    loss: float
    kl: float
    agreement: float


@dataclass(frozen=True)
class ModelFacts:
    """Holds what a file says about the model in it. Whatever it does not say is left out.

    sizes: by the names of transformers' configurations, such as "vocab_size" and "num_hidden_layers".
    tokens: the text of each token, by its id.
    """

    sizes: Mapping[str, int] = field(default_factory=dict)
    tokens: Mapping[int, str] = field(default_factory=dict)


def row_name(variant: str, runtime: str) -> str:
    """Name a row in words. Torch goes without saying."""
    return variant if runtime == TORCH else f"{variant} in {runtime}"
