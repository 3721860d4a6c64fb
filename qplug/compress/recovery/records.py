"""What a caller may say about a recovery, and what comes of one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from qplug.records import Settings

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Recovery:
    """How `qplug.quantize` carries out a variant's `recover=STEPS`.

    pipeline: the diffusers pipeline whose denoiser the model is. Its trajectories are then trained on.
    settings: the `seed`, and for a pipeline its `steps` and a file of prompts in `calibration`.
    by_block: go block by block even where the whole model's training would fit.
    progress: called with what is being done, which includes the loss, and the steps done and their total.
        By default some of that goes to standard error.
    """

    pipeline: Any = None
    settings: Settings = field(default_factory=Settings)
    by_block: bool = False
    progress: Progress | None = None


@dataclass(frozen=True)
class Recovered:
    """The loss on held-out inputs before and after training. The model has the better of the two."""

    steps: int
    by_block: bool
    source: str
    loss: str
    before: float
    after: float

    @property
    def kept(self) -> bool:
        return self.after < self.before

    def __str__(self) -> str:
        return (
            f"recovered for {self.steps} steps{' a block' if self.by_block else ''} on {self.source}: "
            f"the held-out {self.loss} went from {self.before:.3g} to {self.after:.3g}, "
            f"so the {'trained' if self.kept else 'untrained'} weights were kept"
        )
