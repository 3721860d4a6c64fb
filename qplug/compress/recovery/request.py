"""What a caller may say about a recovery."""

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
        Calibration images are trained on beside the trajectories.
    by_block: go block by block even where the whole model's training would fit.
    progress: called with what is being done, which includes the loss, and the steps done and their total.
        By default some of that goes to standard error.
    """

    pipeline: Any = None
    settings: Settings = field(default_factory=Settings)
    by_block: bool = False
    progress: Progress | None = None
